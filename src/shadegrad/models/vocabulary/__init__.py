"""A model's tokens, read from a GGUF file or a folder, and written for GGUF."""
