"""Judges the dispatches of whole shaders that users wrote, whose accesses pass through no accessor."""
