"""The two sides of a problem: rows in memory, shard sets, datasets and samplers."""
