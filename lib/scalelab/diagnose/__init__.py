"""Experiments on a user's unmodified script."""
