"""What each task of a recipe trains, how it is applied, and its report. Each `training.py` uses the public API."""
