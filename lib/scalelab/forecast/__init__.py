"""`scalelab forecast`: a model of more GPUs than were measured."""
