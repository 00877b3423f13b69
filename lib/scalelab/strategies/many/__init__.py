"""`train_many`: many copies of a model on one device."""
