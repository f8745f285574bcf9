"""A monotone network fitted to the gradient of a known convex function."""
