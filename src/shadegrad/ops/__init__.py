"""One module per family of ops. Importing a module registers its ops."""

# Tensors' operators need the first two, and captures the last. They export nothing.
from shadegrad.ops import arithmetic, copy, fused

__all__ = ["arithmetic", "copy", "fused"]
