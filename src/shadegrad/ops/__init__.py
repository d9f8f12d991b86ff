"""One module per family of ops. Importing a module registers its ops."""

# Tensors' operators need the first two, captures the third and the generator the last.
# They export nothing.
from shadegrad.ops import arithmetic, copy, fused, random_key

__all__ = ["arithmetic", "copy", "fused", "random_key"]
