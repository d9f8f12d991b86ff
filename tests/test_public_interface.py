"""Lists what programs may rely on, so that no change to it goes unnoticed.

A program that follows the manual keeps working. A break comes only where users gain, with its upgrade step in
the changelog.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest

import shadegrad as sg
from shadegrad import custom, models, train
from shadegrad.cli import make_parser
from shadegrad.core.limits import FEATURES
from shadegrad.core.profiles import PROFILES
from shadegrad.train.settings import Settings

PINNED = Path(__file__).with_name("public_interface.txt").read_text().splitlines()
OPERATOR = re.compile(r"__(?!(init|new|del|repr|setattr|delattr|getnewargs)__)\w+__")
CONSTRUCTED = {"AdamW", "Case", "Input", "Kernel", "Linear", "Reduction", "Shader", "Tiling"}
"""Programs get objects of the other classes from functions."""
FOR_KERNELS = {
    "Op": "name aliases schedules plan reference saves gradient gradients forward run __call__ may_idle "
    "cases draw grad_cases perf_cases tuning_cases",
    "Planner": "new add add_reduction choose use_subgroups limits",
    "View": "shape dtype ndim size transpose index reshape permute insert",
    "Shader": "dispatch __call__",
    "Limits": "invocations shared_bytes subgroup_size features",
    "Draw": "length choice flag batch shape broadcast tensor",
}
"""Of these classes only the members that the manual describes are promised."""


def signature(function):
    """Without annotations, which may change, and with a default function's address left out."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls")]
    return re.sub(r"<function .*? at 0x\w+>", "...", str(inspect.Signature(bare)))


def members(name, owner):
    """Of a class or an object: what has no leading underscore, and its operators."""
    kind = owner if inspect.isclass(owner) else type(owner)
    ours = [vars(each) for each in kind.__mro__ if each.__module__.startswith("shadegrad")]
    found = {key for each in ours for key in each} | set(getattr(owner, "__dict__", ()))
    if dataclasses.is_dataclass(kind):
        found = found - {"__eq__", "__hash__"} | set(kind.__dataclass_fields__)
    for key in FOR_KERNELS[kind.__name__].split() if kind.__name__ in FOR_KERNELS else found:
        value = inspect.getattr_static(owner, key, None)
        value = getattr(value, "__func__", value)
        if inspect.isfunction(value) and (not key.startswith("_") or OPERATOR.fullmatch(key)):
            yield f"{name}.{key}{signature(value)}"
        elif not key.startswith("_"):
            assert key in found or hasattr(owner, key) or key in inspect.getsource(kind)
            yield f"{name}.{key}"


def exports(module):
    for key in module.__all__:
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        if inspect.ismodule(value):
            yield name
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name}: {', '.join(sorted(each.__name__ for each in value.__mro__[1:-3]))}".rstrip(": ")
        elif not inspect.isclass(value) or key in CONSTRUCTED:
            yield name + signature(value)
        else:
            yield name
        if key in FOR_KERNELS:
            yield from members(name, value)


def flags():
    top = make_parser()
    (commands,) = top._subparsers._group_actions
    yield from (
        f"$ shadegrad {' '.join(each.option_strings)}" for each in top._actions if each.option_strings
    )
    for name, parser in commands.choices.items():
        for action in parser._actions:
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            unset = action.default is False or action.default in (None, [], argparse.SUPPRESS)
            default = "" if unset else f" = {action.default}"
            names = " ".join(action.option_strings) or action.dest.upper()
            yield f"$ shadegrad {name} {names}{choices}{default}"


def words():
    """What programs and scripts name as text."""
    source = "".join(path.read_text() for path in Path(sg.__file__).parent.rglob("*.py"))
    yield from (f"${name}" for name in re.findall(r"SHADEGRAD_[A-Z_]*[A-Z]\b", source))
    yield from (f"$SHADEGRAD_DISABLE={name}" for name in FEATURES)
    yield from (f"shadegrad.device(limits={name!r})" for name in PROFILES)


def objects(folder):
    x = sg.tensor([1.0], requires_grad=True)
    model = models.load(folder, context=64, progress=False)
    with sg.profile() as profile:
        sg.ones(1)
    return {
        "Tensor": x,
        "Device": x.device,
        "Device.memory()": x.device.memory(),
        "Device.limits": x.device.limits,
        "capture()": sg.capture(lambda: None),
        "profile()": profile,
        "profile().rows[0]": profile.rows[0],
        "AdamW": sg.optim.AdamW([x]),
        "Model": model,
        "Tokenizer": model.tokenizer,
        "Generation": model.generate("the"),
        "write_gguf()": typing.get_type_hints(models.write_gguf)["return"],
        "Result": train.Result,
    }


def assert_pinned(lines, pinned):
    assert sorted(pinned - lines) == [], (
        "gone or changed: restore these, or put the upgrade step in CHANGELOG.md"
    )
    assert sorted(lines - pinned) == [], "pin these, or make them private"


def interface(folder):
    return {
        *(line for module in (sg, sg.optim, custom, models, train) for line in exports(module)),
        *(line for name, each in objects(folder).items() for line in members(name, each)),
        *(f"shadegrad.train.finetune({each.name}={each.default!r})" for each in dataclasses.fields(Settings)),
        *flags(),
        *words(),
    }


def bridge():
    module = importlib.import_module("shadegrad.torch")
    return {*exports(module), *members("shadegrad.torch.Linear", module.Linear)}


def test_the_interface_is_as_pinned(plain_model):
    assert_pinned(interface(plain_model), {line for line in PINNED if not line.startswith("shadegrad.torch")})


@pytest.mark.heavy
def test_the_bridge_to_pytorch_is_as_pinned():
    assert_pinned(bridge(), {line for line in PINNED if line.startswith("shadegrad.torch")})
