"""Study, what runs a notebook as one, and for each shipped study its verdict and its own figures."""
