"""Per notebook: its typed parameters and its experiments."""
