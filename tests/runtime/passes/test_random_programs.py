"""Random programs, made of the pieces that patterns look for, give the same with fusion on and off."""

import random
from collections import Counter

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.capture.tracing import trace
from shadegrad.runtime.device import planning_device
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.runtime.tensor_base import value_of
from shadegrad.testing.compare import nmse

WIDTH, RANK, KEYS = 64, 16, 96


class Program:
    """`state` is all that it closes over. Equal seeds give equal programs."""

    def __init__(self, seed, tokens, trains, device):
        self.seed, self.tokens, self.trains = seed, tokens, trains
        rng = np.random.default_rng(0)

        def normal(*shape, dtype="f32"):
            return sg.tensor(rng.normal(0, shape[-1] ** -0.5, shape), dtype, device)

        self.weights = [normal(WIDTH, WIDTH, dtype=dtype) for dtype in ("q8_0", "q8_0", "q8_0", "f32")]
        self.bias, self.gain, self.frequencies = normal(WIDTH), normal(WIDTH) * 8, normal(16)
        self.caches = [normal(1, 2, KEYS, 32) for _ in "kv"]
        self.positions = sg.tensor(np.arange(tokens) + 3, device=device)
        self.x, self.carried = normal(tokens, WIDTH) * 8, normal(tokens, WIDTH) * 8
        self.flat = normal(8 * RANK, WIDTH).reshape(-1).requires_grad_(trains)
        self.state = [self.bias, self.carried, *self.caches]
        if trains:
            self.flat.grad = normal(self.flat.size)
            self.state.append(self.flat.grad)

    def project(self, x):
        pick = self.random
        y = sg.linear(x, pick.choice(self.weights), pick.choice([None, None, self.bias]))
        self.values.append(y)
        if pick.random() < (0.7 if self.trains else 0.2):
            a, b = self.flat.reshape(4, 2, -1)[pick.randrange(4)]
            low = sg.linear(x, a.reshape(RANK, WIDTH)) * 0.5
            self.values.append(update := sg.linear(low, b.reshape(WIDTH, RANK)))
            y = y + update
        return y

    def norm(self, x):
        self.values.append(sg.rms_norm(x, self.random.choice([self.gain, None])))
        return self.values[-1]

    def attend(self, x):
        q, k, v = (self.disturbed(self.project(x)).reshape(1, self.tokens, 2, 32) for _ in "qkv")
        q, k = (sg.rope(each, self.positions, self.frequencies) for each in (q, k))
        self.values.append(k.reshape(x.shape))
        if not self.trains:
            for cache, rows in zip(self.caches, (k, v), strict=True):
                self.disturbed(x)
                sg.write_cache(cache, rows.transpose(1, 2), self.positions[:1])
                self.values.append(cache.reshape(-1, WIDTH)[: self.tokens] * 1)
        return (q + k * v).reshape(x.shape)

    def disturbed(self, x):
        """Now and then something comes between the calls of a pattern."""
        pick = self.random
        if pick.random() < 0.15:
            target, source = pick.choice(self.values[-4:]), pick.choice(self.values)
            if self.trains:
                self.values.append(target * source)
            else:
                writes = [target.copy_, target.__iadd__, lambda y: self.bias.copy_(y[0]), self.carried.copy_]
                pick.choice(writes)(source)
        return x

    def __call__(self):
        pick = self.random = random.Random(self.seed)
        self.values = [self.carried, self.x + 0]
        gate = pick.choice([sg.swiglu, sg.geglu])
        pieces = [
            lambda x, y: y + self.disturbed(self.project(x)),
            lambda x, y: self.disturbed(self.project(x)) * 0.5 + y[pick.choice([slice(None), 0])],
            lambda x, y: self.project(x[::-1]) + y,
            lambda x, y: self.project(x)[::-1] + y,
            lambda x, y: (z := self.project(x)) + z,
            lambda x, y: gate(self.disturbed(self.project(h := self.norm(x))), self.project(h)),
            lambda x, y: gate(self.project(x), self.project(pick.choice([x, y]))),
            lambda x, y: self.attend(self.norm(x)),
            lambda x, y: self.norm(x + y),
        ]
        for _ in range(pick.randint(1, 4)):
            self.values.append(pick.choice(pieces)(self.values[-1], pick.choice(self.values)))
        results = [self.values[-1], *pick.sample(self.values, pick.choice([0, 0, 1]))]
        if self.trains:
            sum(sg.tanh(each).sum() for each in [*results, self.flat[:1]]).backward()
        return [each.detach() for each in results]


def addresses(view):
    steps = np.ix_(*(np.arange(n) * stride for n, stride in zip(view.shape, view.strides, strict=True)))
    return view.offset + sum(steps, np.zeros(view.shape, int))


def interpreted(program, traced):
    """The results and the state, with each call computed by its op's reference."""
    memory = {}

    def flat(value):
        if value.storage not in memory:
            size = sum(value.storage.sizes) // value.dtype.block_bytes * value.dtype.block
            start = np.random.default_rng(size).normal(0, 0.2, size)
            memory[value.storage] = np.arange(size) + 3 if value.dtype == "i32" else start
        return memory[value.storage]

    for call in traced.graph.calls:
        arguments = {name: flat(value)[addresses(value.view)] for name, value in call.inputs.items()}
        if call.op.name in ("copy", "fill"):
            given = arguments.get("source", call.options.get("value"))
        else:
            options = {name: value for name, value in call.options.items() if name != "dtype"}
            given = call.op.reference(**arguments, **options)
        for value, values in zip(
            call.outputs, given if isinstance(given, tuple | list) else [given], strict=True
        ):
            if value:
                flat(value)[addresses(value.view)] = values
    results = [value_of(each.at(None, {}) if hasattr(each, "at") else each) for each in traced.result]
    return [flat(value)[addresses(value.view)] for value in (*results, *map(value_of, program.state))]


@pytest.mark.parametrize(("tokens", "trains"), [(1, False), (4, False), (80, False), (80, True)])
def test_the_references_of_both_graphs_agree(tokens, trains):
    fewer = Counter()
    devices = [planning_device(PROFILES["nvidia"].without(*off)) for off in ([], ["fusion"])]
    for seed in range(40):
        with dry_run(), sg.precision("fast" if seed % 2 else "exact"):
            programs = [Program(seed, tokens, trains, device) for device in devices]
            fused, plain = traces = list(map(trace, programs))
        for got, expected in zip(*map(interpreted, programs, traces), strict=True):
            assert nmse(got, expected) < 1e-20, seed
        fewer[len(fused.graph.calls) < len(plain.graph.calls)] += 1
    assert fewer[True] > fewer[False]


@pytest.mark.parametrize(
    ("tokens", "trains", "profile"),
    [
        (1, False, "lavapipe"),
        *[pytest.param(80, trains, "lavapipe", marks=pytest.mark.heavy) for trains in (False, True)],
        *[pytest.param(n, n > 1, "nvidia", marks=pytest.mark.heavy) for n in (1, 80)],
    ],
)
def test_both_plans_agree_on_a_device(tokens, trains, profile):
    base = sg.device("vulkan")
    devices = [base._hold_to("test", PROFILES[profile].without(*off)) for off in ([], ["fusion"])]
    for seed in range(12):
        programs = [Program(seed, tokens, trains, device) for device in devices]
        fused, plain = ([*sg.capture(program)(), *program.state] for program in programs)
        for got, expected in zip(fused, plain, strict=True):
            assert nmse(got.numpy(), expected.numpy()) < 1e-9, seed
