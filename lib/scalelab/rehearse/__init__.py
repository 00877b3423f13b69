"""Runs the user's job as rank 0 of many GPUs, on the one that they have."""
