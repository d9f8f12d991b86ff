from pathlib import Path

import pytest

from shadegrad.cli import selection
from shadegrad.runtime.registry import OPS


@pytest.fixture
def faulty():
    """The ops of faulty.py by their fault, without leaving them registered."""
    before = dict(OPS)
    yield {op.fault: op for op in selection.ops(None, [Path(__file__).with_name("faulty.py")])}
    OPS.clear()
    OPS.update(before)
