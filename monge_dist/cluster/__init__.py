"""Slurm: batch scripts, and the queue."""
