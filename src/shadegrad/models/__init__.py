"""Runs language models. It needs the `models` extra; docs/models.md is the guide."""

from shadegrad.core.extras import needs

with needs("models", "working with models"):
    from shadegrad.models.export import write_gguf
    from shadegrad.models.generation import Generation
    from shadegrad.models.loading import load
    from shadegrad.models.merging import merge
    from shadegrad.models.model import Model
    from shadegrad.models.tokenizer import Tokenizer

__all__ = ["Generation", "Model", "Tokenizer", "load", "merge", "write_gguf"]
