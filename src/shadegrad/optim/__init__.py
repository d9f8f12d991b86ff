"""Optimisers."""

from shadegrad.optim.adamw import AdamW

__all__ = ["AdamW"]
