"""Every op by name. Tensors' operators, the runner and the fuzzer all find ops here."""

from typing import Any

OPS: dict[str, Any] = {}
