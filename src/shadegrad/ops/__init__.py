"""One module per family of ops. Importing a module registers its ops."""

# Tensors' operators need these two, which export nothing.
from shadegrad.ops import arithmetic, copy

__all__ = ["arithmetic", "copy"]
