"""Records become tokens, which are cut and packed into the rows of each step."""
