"""Typed recipes. Nothing here imports torch."""
