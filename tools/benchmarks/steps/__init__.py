"""What the sections run. A step takes the `Bench`, measures, and gives rows of a table."""
