"""Rewrites of a graph. Each keeps what its results, and the tensors that it changes, come to hold."""
