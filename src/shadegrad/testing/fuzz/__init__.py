"""The dispatch fuzzer: plans without a device, audited kernels, and values."""
