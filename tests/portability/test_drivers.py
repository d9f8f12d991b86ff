"""The ops on other drivers and at other subgroup sizes."""

import re

import pytest

from shadegrad.runtime.registry import OPS

pytestmark = pytest.mark.heavy

# The driver, lavapipe's vector width in bits, and the subgroup size that they give.
SETUPS = {
    "lavapipe-22": ("OLD_LAVAPIPE", 256, 8),
    "swiftshader": ("SWIFTSHADER", 256, 4),
    "lanes-4": ("LAVAPIPE", 128, 4),
    "lanes-16": ("LAVAPIPE", 512, 16),
}
# Beside each op's first case: packed types, ragged edges, masks, and reductions that are split.
AWKWARD = [
    r"^copy\(source=f32\[3,64\],dtype=q4_0",
    r"^copy\(source=f32\[7\],into=f16",
    r"^attention\(.*alibi_max_bias",
    r"^attention\(q=f32\[2,9,2,64\],k=q8_0",
    r"^cross_entropy\(logits=f32\[5,262144\]",
    r"^geglu_backward\(.*:large.*approximate=tanh",
    r"^out_prod\(a=q4_0\[2,1,48,160\]",
    r"^out_prod\(a=q8_0\[20000,32\]",
    r"^softmax\(x=f16\[11,67\]",
    r"^softmax\(.*:empty_row,sinks",
]
ON_WEBGPU = ["attention", "cross_entropy_backward", "geglu_backward", "out_prod", "softmax"]


@pytest.fixture(params=SETUPS)
def setup(request):
    return request.param


@pytest.fixture
def driver(python, setup, tmp_path):
    name, width, _ = SETUPS[setup]
    # Machine code cached at one vector width must not be served at another.
    return python.on_driver(name).with_variables(
        LP_NATIVE_VECTOR_WIDTH=str(width), MESA_SHADER_CACHE_DIR=str(tmp_path)
    )


def first_cases(names):
    return [
        rf"^{name}\({re.escape(str(next(iter(OPS[name].cases()))))}(,schedule=(portable|subgroup))?\)"
        for name in names
    ]


def check(driver, patterns, *arguments):
    results = driver.check_ops("-p", "|".join(patterns), *arguments)
    assert [result for result in results if result["status"] != "ok"] == []
    lines = [f"{result['op']}({result['params']})" for result in results]
    assert [pattern for pattern in patterns if not any(re.search(pattern, line) for line in lines)] == []
    return results


@pytest.mark.parametrize("schedule", ["portable", "subgroup"])
def test_every_op_is_right_on_vulkan(driver, schedule):
    names = [name for name, op in OPS.items() if schedule in op.schedules]
    awkward = [pattern for pattern in AWKWARD if re.search(r"\w+", pattern)[0] in names]
    results = check(driver, first_cases(names) + awkward, "-b", "vulkan", "--schedule", schedule)
    assert {result["op"] for result in results} == set(names)


def test_the_core_kernels_are_right_on_webgpu(driver):
    results = check(driver, first_cases(ON_WEBGPU), "-b", "webgpu")
    assert {result["schedule"] for result in results} >= {"portable", "subgroup"}


@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
def test_out_prod_of_ones_is_exact_at_each_subgroup_size(driver, setup, backend):
    expected = {"subgroup_size": SETUPS[setup][2], "portable": [33], "subgroup": [33]}
    assert driver.script("ones.py", backend) == expected
