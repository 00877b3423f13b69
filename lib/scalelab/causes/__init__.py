"""What a stored diagnosis shows, in numbers. Every tool that reads one comes here."""
