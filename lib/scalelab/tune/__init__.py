"""Cures as patches to the user's source, and their proof."""
