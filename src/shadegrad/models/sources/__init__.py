"""Where a model comes from. `open_model` makes a `Source` of a GGUF file, a folder or a Hugging Face id."""
