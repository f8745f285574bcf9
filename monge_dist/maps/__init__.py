"""A finished map: its file, and the object that users call."""
