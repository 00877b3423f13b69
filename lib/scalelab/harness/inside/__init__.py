"""What runs inside the script. It needs only Python 3.10, torch and NumPy, since that may be all that is there."""
