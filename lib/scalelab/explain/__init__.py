"""`scalelab explain`: one reader for each kind of file, and its findings."""
