"""Losses, as ordered phases of updates."""
