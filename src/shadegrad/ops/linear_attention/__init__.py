"""The two ops of a gated delta net: a short causal convolution, and the gated delta rule."""
