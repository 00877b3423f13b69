"""Runs a command so that it changes nothing. It knows nothing of training."""
