"""Weighted points on the globe, spread evenly over its land."""
