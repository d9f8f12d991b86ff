"""What a run would do, found without training."""
