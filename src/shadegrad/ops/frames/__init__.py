"""Kernel shapes that several ops share, each with its template."""
