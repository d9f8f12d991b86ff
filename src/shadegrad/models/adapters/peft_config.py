"""PEFT's adapter_config.json: what an adapter targets, and the rank and scale of each target."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from statistics import mode
from typing import Any, NamedTuple

from shadegrad.core.errors import ModelError
from shadegrad.models.families.names import OUTER_PARTS
from shadegrad.models.formats.values import Values

CONFIG = "adapter_config.json"
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to initialise an adapter, such as PiSSA, change the base's weights too."""
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "revision", "task_type"),
    *("exclude_modules", "layers_pattern", "layers_to_transform", "lora_dropout"),
    *("corda_config", "eva_config", "loftq_config", "megatron_core", "qalora_group_size", "runtime_config"),
)
_CHOICE = re.compile(r"\((?:\?:)?|[*+?{]")
_MAX_CHOICES, _MAX_PATTERNS, _MAX_PATTERN_LENGTH = 4, 1 << 11, 1 << 10
_EXPERTS_SINCE = (0, 19, 1)
"""The first PEFT in which a is on the side of the inputs for every model's experts."""


def _by_module(config: Values, key: str, default: float) -> Callable[[str], float]:
    """As in PEFT, the first pattern that matches the end of a module's name gives its number."""
    section, patterns = config.section(key), []
    if len(section.values) > _MAX_PATTERNS:
        config.refuse(key, f"the limit is {_MAX_PATTERNS:,} patterns")
    for pattern in section.values:
        # Matching takes exponential time in the number of choices.
        tangled = len(_CHOICE.findall(pattern)) > _MAX_CHOICES or re.search(r"\)[*+{]", pattern)
        if tangled or len(pattern) > _MAX_PATTERN_LENGTH:
            config.refuse(key, f"the pattern {pattern[:80]!r} is too intricate; list the modules instead")
        try:
            patterns.append((re.compile(rf"(.*\.)?({pattern})$"), section.number(pattern)))
        except (re.error, OverflowError) as error:
            config.refuse(key, f"{pattern[:80]!r} is not a regular expression: {error}")
    return lambda module: next((number for each, number in patterns if each.match(module)), default)


def _listed(config: Values, key: str) -> set[str]:
    names = config.get(key, [])
    if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
        config.refuse(key, "it must be a list of names")
    return set(names)


def _is_among(name: str, targets: Collection[str]) -> bool:
    """PEFT takes a target for any name that ends with it."""
    parts = name.split(".")
    return any(".".join(parts[start:]) in targets for start in range(len(parts)))


class PeftConfig:
    """Refuses what would change the result and is not implemented."""

    def __init__(self, config: Values) -> None:
        config.choice("peft_type", ["LORA"])
        config.choice("bias", ["none"], "none")
        config.choice("init_lora_weights", _KEEP_THE_BASE, True)
        self._config, self._stabilised = config, config.flag("use_rslora")
        self._rank_of = _by_module(config, "rank_pattern", config.whole("r", 8))
        self._alpha_of = _by_module(config, "alpha_pattern", config.number("lora_alpha", 8))
        listed = isinstance(config.get("target_modules"), list)
        self._modules = _listed(config, "target_modules") if listed else None
        self.ties_head = config.flag("ensure_weight_tying")
        """A tied head shares the embedding's matrices, and PEFT then leaves it out of the targets."""
        if self.ties_head and self._modules is not None:
            self._modules.add(OUTER_PARTS["output"])
        self._parameters = _listed(config, "target_parameters")
        self._version = tuple(map(int, re.findall(r"\d{1,9}", str(config.get("peft_version", "")))[:3]))
        config.refuse_unread(_HARMLESS)

    def targets_parameter(self, name: str) -> bool:
        return _is_among(name, self._parameters)

    def swaps_experts(self, transposed: bool) -> bool:
        """Whether the PEFT that saved it took the experts' outputs for their inputs."""
        return self._version == (0, 19, 0) or (self._version < _EXPERTS_SINCE and not transposed)

    def alpha(self, target: str, rank: int) -> float:
        """For a module or a parameter and the rank of its matrices, PEFT's scale times that rank."""
        if not (self._modules is None or _is_among(target, self._modules) or self.targets_parameter(target)):
            self._config.refuse("target_modules", f"it leaves out {target}, which has matrices")
        if rank != self._rank_of(target):
            raise ModelError(f"{target} has rank {rank}, but {CONFIG} says {self._rank_of(target):g}")
        return self._alpha_of(target) * (math.sqrt(rank) if self._stabilised else 1)


class Target(NamedTuple):
    """A module or a parameter of transformers' model that has an adapter."""

    rank: int
    alpha: float
    is_parameter: bool


def _in_layer(name: str) -> str:
    """ "mlp.up_proj" for "model.layers.0.mlp.up_proj"."""
    return re.sub(r"^model\.(layers\.\d+\.)?", "", name)


def _whole(number: float) -> float:
    return int(number) if number % 1 == 0 else number


def _patterns(numbers: Mapping[str, float], usual: float) -> dict[str, float]:
    """The exceptions, once for all layers where those agree."""
    alike: dict[str, set[float]] = defaultdict(set)
    for name, number in numbers.items():
        alike[_in_layer(name)].add(number)
    return {
        _in_layer(name) if len(alike[_in_layer(name)]) == 1 else name.removeprefix("model."): _whole(number)
        for name, number in numbers.items()
        if number != usual
    }


def _shortened(chosen: Collection[str], base: Collection[str], shorten: Callable[[str], str]) -> set[str]:
    """The short names, unless they would stand for more of the base than was chosen."""
    short = set(map(shorten, chosen))
    return short if sum(_is_among(name, short) for name in base) == len(chosen) else set()


def describe(targets: Mapping[str, Target], base: Collection[str], prefix: str | None) -> dict[str, Any]:
    """The config. Names are the text model's own, and `base` has all that could be targets.

    For a multimodal model, `prefix` replaces their `model.`. Its targets are named in full, since short names
    would match an image encoder's too. PEFT then also raises for a class with other names, where it would
    only warn of missing matrices and run the model unchanged.
    """
    parameters = {name for name, each in targets.items() if each.is_parameter}
    modules = targets.keys() - parameters
    has_experts = any(".experts." in name for name in base)

    def short_module(name: str) -> str:
        # PEFT takes a bare `up_proj` for the experts' too.
        return _in_layer(name) if has_experts and ".mlp." in name else name.rpartition(".")[2]

    def listed(chosen: set[str], shorten: Callable[[str], str]) -> list[str]:
        if prefix:
            return sorted(name.replace("model.", prefix, 1) for name in chosen)
        return sorted(_shortened(chosen, base, shorten) or chosen)

    rank, alpha = mode((each.rank, each.alpha) for each in targets.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": _whole(alpha),
        "rank_pattern": _patterns({name: each.rank for name, each in targets.items()}, rank),
        "alpha_pattern": _patterns({name: each.alpha for name, each in targets.items()}, alpha),
        "target_modules": listed(modules, short_module),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    if parameters:
        config["target_parameters"] = listed(parameters, _in_layer)
        config["peft_version"] = ".".join(map(str, _EXPERTS_SINCE))
    return config
