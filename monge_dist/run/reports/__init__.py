"""What `evaluate` finds for the tasks whose baselines are trained on the loop."""
