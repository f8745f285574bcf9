"""Finding and fetching the weights of CLIP, the decoders and the metrics."""
