"""The kernel reference leaves nothing out, and the tutorial shows the examples as they are."""

import dataclasses
import re
from pathlib import Path

import pytest

from shadegrad import custom
from shadegrad.core.cases import LAYOUTS
from shadegrad.shaders.language.calls import ATOMICS, BUILTINS
from shadegrad.shaders.templating import TEMPLATES

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/kernel-reference.md").read_text()
LISTS = {
    "exports": custom.__all__,
    "draw": [name for name in vars(custom.Draw) if not name.startswith("_")],
    "layouts": LAYOUTS,
    "view": ["shape", "dtype", "ndim", "size", "reshape", "transpose", "permute", "insert", "index"],
    "fields": [each.name for kind in (custom.Kernel, custom.Tiling) for each in dataclasses.fields(kind)],
    "reduction": custom.Reduction._fields,
    "built-ins": sorted(set(BUILTINS) - set(ATOMICS)),
    "library": re.findall(r"^fn (\w+)", (TEMPLATES / "assembly/library.wgsl.j2").read_text(), re.MULTILINE),
    "macros": re.findall(r"{% macro (\w+)", (TEMPLATES / "include/team.wgsl.j2").read_text()),
}


@pytest.mark.parametrize("kind", LISTS)
def test_the_reference_lists_every_name(kind):
    assert LISTS[kind]
    assert [name for name in LISTS[kind] if not re.search(rf"`{name}[`(]", REFERENCE)] == []


def test_the_tutorial_shows_the_examples():
    examples = "".join((ROOT / f"examples/{name}.py").read_text() for name in ("softsign", "layer_norm"))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/custom-kernels.md").read_text(), re.DOTALL)
    assert [block for block in blocks if "# prints" not in block and block not in examples] == []
