"""What a collective costs: the one model of a link, and its measured figures."""
