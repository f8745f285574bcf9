"""Maintainers' scripts. Run them from the project's root with `python -m scripts.NAME`."""
