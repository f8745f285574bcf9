"""The kinds of input that `shards build` reads."""
