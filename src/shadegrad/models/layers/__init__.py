"""The parts that models are built from. Each is a frozen dataclass of settings, with functions of tensors.

Checkpoints record every setting that differs from its default. So give a new field a default that changes
nothing, and never rename a field or change a default.
"""
