"""All that knows of ranks and precision."""
