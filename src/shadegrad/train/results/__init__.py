"""What a run writes: adapters, checkpoints and its log."""
