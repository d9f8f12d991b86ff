"""Random programs of views, arithmetic and in-place writes, against differences of the same in NumPy."""

import operator
import random

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.testing.compare import nmse

SHAPES = [(2, 3, 4), (3, 4), (4,)]
STEP = 1e-30


def random_view(rng, x):
    on_host = isinstance(x, np.ndarray)
    kind = rng.choice(["index", "index", "permute", "reshape", "broadcast"])
    if kind == "permute":
        order = rng.sample(range(x.ndim), x.ndim)
        return x.transpose(order) if on_host else x.permute(order)
    if kind == "reshape":
        return x.reshape(rng.choice([(-1,), (2, -1) if x.size % 2 == 0 else (-1, 1), x.shape[::-1]]))
    if kind == "broadcast":
        shape = (2, *[3 if length == 1 else length for length in x.shape])
        return x if x.size > 24 else np.broadcast_to(x, shape) if on_host else x.broadcast_to(shape)
    return x[random_key(rng, x.shape)]


def random_key(rng, shape):
    def item(length):
        at = rng.randrange(length)
        return rng.choice([slice(None), at, slice(at, None, 2), slice(at + 1), slice(at, None, -1)])

    return (*map(item, shape), *[None] * rng.randrange(2), ...)


def fit(rng, x, shape):
    """A part of x that broadcasts to `shape`."""
    x = x[(*[rng.randrange(length) for length in x.shape[: max(0, x.ndim - len(shape))]], ...)]
    lengths = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    return x[(*[slice(want if have >= want else 1) for have, want in lengths], ...)]


def program(seed, leaves):
    """Takes tensors or complex arrays, and makes the same choices for both."""
    rng, pool = random.Random(seed), list(leaves)
    keep = np.array if isinstance(leaves[0], np.ndarray) else lambda x: x
    for _ in range(12):
        a, kind = rng.choice(pool), rng.random()
        b = fit(rng, rng.choice(pool), a.shape)
        if kind < 0.5:
            pool.append(random_view(rng, a))
        elif kind < 0.8:
            pool.append(keep(rng.choice([a + b, b - a, a * b / 2, a / (b * b + 1)])))
        else:
            made = keep(a * 0.5)
            key, earlier = random_key(rng, a.shape), made[random_key(rng, a.shape)]
            source = fit(rng, rng.choice([b, made]), made[key].shape)
            update = rng.choice([None, operator.iadd, operator.imul])
            made[key] = update(made[key], keep(source)) if update else keep(source)
            pool += [made, earlier]
    weights = np.random.default_rng(seed)
    chosen = [*leaves, *rng.sample(pool, 6), pool[-1]]
    return sum((each * weights.normal(size=each.shape)).sum() for each in chosen)


def check(seed, call):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in SHAPES]
    leaves = [sg.tensor(array, requires_grad=True) for array in arrays]
    call(seed, leaves).backward()
    for at, leaf in enumerate(leaves):
        # A step along the imaginary axis gives the derivative with no cancellation.
        expected = np.empty(leaf.shape)
        for index in np.ndindex(leaf.shape):
            moved = [array.astype(complex) for array in arrays]
            moved[at][index] += STEP * 1j
            expected[index] = program(seed, moved).imag / STEP
        assert nmse(leaf.grad.numpy(), expected) < 1e-10, f"leaf {at} of seed {seed}"


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 300), marks=pytest.mark.heavy)], ids=str)
def test_random_programs(seeds):
    for seed in seeds:
        check(seed, program if seed % 2 else lambda *arguments: sg.recompute(program, *arguments))
