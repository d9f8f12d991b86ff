"""Writes a plan for other engines: its shaders, a manifest, its data, and a player for browsers."""
