"""Records a function as a graph, and replays it."""
