"""`scalelab compare` for two stored results, and `compare_strategies` for one model."""
