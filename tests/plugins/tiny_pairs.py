"""Preference pairs for the short run of `tiny_run`, of several lengths."""

PAIRS = [
    {"prompt": f"say {n}", "chosen": " the rain" * (n % 3 + 1), "rejected": " no" * (n % 2 + 1)}
    for n in range(20)
]
