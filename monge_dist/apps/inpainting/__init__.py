"""Filling holes in images, learned from images with holes and other, intact ones."""
