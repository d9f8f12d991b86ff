"""Turns a graph into an executable: launches, their order and barriers, and offsets in arenas."""
