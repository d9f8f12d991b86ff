"""The containers: GGUF, safetensors, JSON and checkpoints. Nothing here knows an architecture."""
