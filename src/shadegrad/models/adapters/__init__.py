"""LoRA adapters: on a device, and in the files that llama.cpp and PEFT read."""
