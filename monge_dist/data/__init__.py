"""Shards, tables and streams."""
