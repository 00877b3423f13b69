"""Reads and edits the user's source, for the cures."""
