"""Every op by name."""

from typing import Any

OPS: dict[str, Any] = {}
"""What the runner, the fuzzer and `emit` work on: the latest op of each name."""
BUILT_IN: dict[str, Any] = {}
"""What tensors' operators call: the first op of each name."""
