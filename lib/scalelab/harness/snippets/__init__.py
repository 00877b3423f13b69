"""Functions that a patch copies into the user's file, with their imports. They need nothing but torch."""
