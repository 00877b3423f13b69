"""What runs in each Python of the command. It needs only the standard library, and Python 3.10."""
