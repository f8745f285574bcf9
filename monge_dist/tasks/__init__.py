"""What each job plugs into the training loop."""
