"""Turns the trace of a function into a plan that can be replayed."""
