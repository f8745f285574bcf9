"""Parse, call, print. Heavy imports happen inside the commands."""
