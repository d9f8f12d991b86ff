"""Puts kernels through real GPU drivers' compilers, on Mesa's mock devices. Run `tools/compilers`."""
