"""Timings and accuracy figures. Run them from the project's root with `python -m benchmarks.NAME`."""
