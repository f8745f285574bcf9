"""Protocols, costs and closed forms."""
