"""What runs inside the processes of a script under diagnosis."""
