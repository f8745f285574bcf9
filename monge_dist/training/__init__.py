"""The one training loop, with its checkpoints, weight average and logging."""
