"""A colour map from one set of photos to another's lighting."""
