"""Where a recipe becomes objects, and the run folder."""
