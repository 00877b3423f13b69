"""Starts a user's command, finds its steps, switches what it does, and returns typed samples."""
