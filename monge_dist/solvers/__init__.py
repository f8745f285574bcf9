"""From a problem to networks and phases for the one loop, and the validator."""
