"""What becomes of an op call: it runs now, is appended to a graph, or in a dry run is only planned."""
