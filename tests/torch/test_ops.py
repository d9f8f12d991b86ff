"""The ops against PyTorch's own in float64, and against its rules for custom ops."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest

import shadegrad as sg
from shadegrad.runtime.op import TOLERANCE, Op
from shadegrad.runtime.settings import current_precision

pytestmark = pytest.mark.heavy
TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
OPS = ("attention", "softmax", "geglu", "cross_entropy", "linear_cross_entropy", "frozen_head", "linear")


def with_sinks(torch, scores, sinks):
    logits = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return logits.softmax(-1)[..., :-1], logits.logsumexp(-1)


@pytest.fixture
def problem(torch, sgt, normal):
    """Gives our function, the same in plain PyTorch, and leaves for both. They take views of the leaves."""
    functional = torch.nn.functional
    shown = torch.arange(12) != torch.tensor([3, 7]).view(2, 1, 1, 1)
    target = torch.tensor([[3, -100, 39, 0, 1, 2], [5, 5, -100, 7, 8, 9]])

    def attention(q, k, v, sinks):
        options = {"mask": shown.expand(2, 4, 12, 12), "window": 5, "softcap": 3.0, "return_lse": True}
        return sgt.attention(q.transpose(1, 2), k, v, sinks=sinks, **options)

    def plain_attention(q, k, v, sinks):
        scores = 3 * (q.transpose(1, 2) @ k.repeat_interleave(2, 1).mT / 32**0.5 / 3).tanh()
        hidden = ~(shown & torch.ones(12, 12, dtype=torch.bool).tril().triu(-4))
        weights, lse = with_sinks(torch, scores.masked_fill(hidden, -torch.inf), sinks)
        return weights @ v.repeat_interleave(2, 1), lse

    def plain_loss(logits, **options):
        return functional.cross_entropy(logits.transpose(1, 2), target, **options)

    def make(name, dtype=torch.float32):
        draw = partial(normal, dtype=dtype)
        head = sgt.Linear(sgt.from_torch(normal(40, 32) / 6, "q8_0"))
        values = sgt.to_torch(head.weight).double()
        return {
            "attention": (
                attention,
                plain_attention,
                [draw(2, 12, 4, 32), draw(2, 2, 12, 32), draw(2, 2, 12, 32), draw(4)],
            ),
            "softmax": (
                lambda x, mask, sinks: sgt.softmax(x.transpose(0, 1), scale=0.5, mask=mask, sinks=sinks),
                lambda x, mask, sinks: with_sinks(torch, 0.5 * x.transpose(0, 1) + mask, sinks)[0],
                [draw(3, 2, 4, 8), draw(4, 8), draw(3)],
            ),
            "geglu": (
                lambda both: sgt.geglu(*both.chunk(2, -1)),
                lambda both: functional.gelu(both[:, :8], approximate="tanh") * both[:, 8:],
                [draw(4, 16)],
            ),
            "cross_entropy": (
                lambda logits: sgt.cross_entropy(logits.mT, target, reduction="none", label_smoothing=0.1),
                lambda logits: plain_loss(logits.mT, reduction="none", label_smoothing=0.1),
                [draw(2, 40, 6)],
            ),
            "linear_cross_entropy": (
                lambda x, weight: sgt.linear_cross_entropy(x[:, 1:], weight, target, softcap=9.0),
                lambda x, weight: plain_loss(9 * (x[:, 1:] @ weight.T / 9).tanh()),
                [draw(2, 7, 32), draw(40, 32)],
            ),
            "frozen_head": (
                lambda x: sgt.linear_cross_entropy(x, head, target),
                lambda x: plain_loss(x @ values.T),
                [draw(2, 6, 32)],
            ),
            "linear": (lambda x: head(x[:, 1:]), lambda x: x[:, 1:] @ values.T, [draw(2, 7, 32)]),
        }[name]

    return make


@pytest.fixture
def differentiate(torch):
    """Gives a function's results and then its gradients."""

    def run(function, leaves):
        results = function(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        # Quarters are exact in every type.
        seeds = [(torch.arange(y.numel()) * 5 % 7 - 2).view(y.shape).to(y) / 4 for y in results]
        return [*results, *torch.autograd.grad(results, leaves, seeds)]

    return run


@pytest.fixture
def opcheck(torch, calls_of):
    """Puts each call of our ops that a function makes, forward and backward, through PyTorch's checks."""

    def check(function):
        forward, *backward = calls_of(function)
        assert forward[1][0].requires_grad
        for op, args, kwargs in (forward, *backward):
            args = [
                x.detach().requires_grad_(x.requires_grad and op is forward[0]) if torch.is_tensor(x) else x
                for x in args
            ]
            assert set(torch.library.opcheck(op, tuple(args), kwargs).values()) == {"SUCCESS"}

    return check


@pytest.fixture
def calls_of(torch):
    """Gives the calls of our ops that a function makes, with their arguments."""

    class Recorder(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "shadegrad":
                self.calls.append((op, args, kwargs))
            return op(*args, **kwargs)

    def record(function):
        with Recorder() as recorder:
            recorder.calls = []
            function()
        return recorder.calls

    return record


def in_float64(leaves):
    return [leaf.detach().double().requires_grad_() for leaf in leaves]


# The bridge treats f16 as it does bf16, so the ops whose kernels are slow to compile take only one of them.
@pytest.mark.parametrize(("name", "dtype"), [*product(OPS, ("f32", "bf16")), *product(OPS[1:4], ["f16"])])
def test_values_gradients_and_opcheck(torch, problem, differentiate, opcheck, distance, name, dtype):
    ours, plain, leaves = problem(name, getattr(torch, TYPES[dtype]))
    for got, want in zip(differentiate(ours, leaves), differentiate(plain, in_float64(leaves)), strict=True):
        # A gradient is rounded, and so is the result that it is computed from.
        assert distance(got, want) < 2 * TOLERANCE[dtype]
    opcheck(lambda: differentiate(ours, leaves))


@pytest.mark.parametrize("name", OPS)
def test_compiling_and_checkpointing_change_nothing(torch, problem, differentiate, name):
    ours, _, leaves = problem(name)
    checkpoint = partial(
        importlib.import_module("torch.utils.checkpoint").checkpoint, ours, use_reentrant=False
    )
    torch.compiler.reset()
    want = differentiate(ours, leaves)
    for function in (torch.compile(ours, backend="aot_eager", fullgraph=True), checkpoint):
        assert all(map(torch.equal, differentiate(function, leaves), want))
    with torch.autocast("cpu", torch.bfloat16):
        got = differentiate(ours, leaves)
    if name == "linear":
        assert got[0].dtype == torch.bfloat16 and torch.allclose(got[1], want[1], atol=0.05)
    else:
        assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("name", ["attention", "linear_cross_entropy", "linear"])
def test_backward_keeps_the_forwards_precision(torch, problem, monkeypatch, name):
    ours, _, leaves = problem(name)
    seen, run = [], Op.run

    # The kernels stay exact, which spares compiling others.
    def spy(*arguments, **options):
        seen.append(current_precision.get())
        with sg.precision("exact"):
            return run(*arguments, **options)

    monkeypatch.setattr(Op, "run", spy)
    torch.compiler.reset()
    compiled = torch.compile(lambda: ours(*leaves), backend="aot_eager", fullgraph=True)
    for function, mode in ((lambda: ours(*leaves), "fast"), (compiled, "fast"), (compiled, "exact")):
        seen.clear()
        with sg.precision(mode):
            result = function()
        with ThreadPoolExecutor(1) as pool:
            pool.submit((result[0] if name == "attention" else result).sum().backward).result()
        assert len(seen) >= 2 and set(seen) == {mode}


@pytest.mark.parametrize("name", OPS)
def test_second_order_and_forward_mode_are_errors(torch, problem, name):
    ours, _, leaves = problem(name)
    result = ours(*leaves)
    loss = (result[0] if name == "attention" else result).square().sum()
    first, *_ = torch.autograd.grad(loss, leaves, create_graph=True)
    with pytest.raises(sg.GradientError, match="first-order"):
        first.sum().backward()
    dual = torch.autograd.forward_ad
    with dual.dual_level(), pytest.raises(sg.GradientError, match="no forward mode"):
        ours(dual.make_dual(leaves[0].detach(), torch.ones_like(leaves[0])), *leaves[1:])


def test_kv_length_and_rows_with_nothing_visible(torch, sgt, normal, differentiate):
    leaves = normal(2, 4, 12, 32), normal(2, 2, 12, 32), normal(2, 2, 12, 32)
    attend = partial(sgt.attention, causal=True, return_lse=True)
    want = differentiate(lambda q, k, v: attend(q, k[:, :, :8], v[:, :, :8]), leaves)
    assert want[1][..., :4].isneginf().all() and not want[0][:, :, :4].any() and not want[2][:, :, :4].any()
    for length in (8, torch.tensor([8, 8])):
        for got, each in zip(differentiate(partial(attend, kv_length=length), leaves), want, strict=True):
            torch.testing.assert_close(got, each)


def test_attention_dropout(torch, sgt, normal, differentiate, opcheck, distance):
    leaves = normal(2, 4, 12, 32), normal(2, 2, 32, 32), normal(2, 2, 32, 32)
    ours = partial(sgt.attention, dropout_p=0.25, return_lse=True)

    def seeded(function, leaves=leaves):
        torch.manual_seed(5)
        return differentiate(function, leaves)

    # With the identity for values, the result is the weights.
    kept = seeded(ours, (*leaves[:2], torch.eye(32).repeat(2, 2, 1, 1).requires_grad_()))[0] != 0
    assert 0.7 < kept.float().mean() < 0.8

    def plain(q, k, v):
        scores = q @ k.repeat_interleave(2, 1).mT / 32**0.5
        return (scores.softmax(-1) * kept / 0.75) @ v.repeat_interleave(2, 1), scores.logsumexp(-1)

    got = seeded(ours)
    for each, want in zip(got, differentiate(plain, in_float64(leaves)), strict=True):
        assert distance(each, want) < TOLERANCE["f32"]
    assert not torch.equal(ours(*leaves)[0], got[0])
    checkpoint = importlib.import_module("torch.utils.checkpoint").checkpoint
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for function in (compiled, partial(checkpoint, ours, use_reentrant=False)):
        assert all(map(torch.equal, seeded(function), got))
    opcheck(lambda: seeded(ours))


def test_attention_with_values_that_are_part_of_large_keys(torch, sgt, normal, differentiate, distance):
    leaves = normal(1, 2, 21, 576), normal(1, 1, 21, 576)
    plain = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    got = differentiate(lambda q, k: sgt.attention(q, k, k[..., :512], causal=True), leaves)
    want = differentiate(lambda q, k: plain(q, k, k[..., :512]), in_float64(leaves))
    assert max(map(distance, got, want)) < TOLERANCE["f32"]


def test_results_can_be_changed_in_place_and_be_empty(torch, sgt, normal):
    gate = normal(4, 8)
    sgt.geglu(gate, gate.detach()).mul_(0).sum().backward()
    assert not gate.grad.any()
    empty = normal(0, 8)
    sgt.softmax(sgt.geglu(empty, empty)).sum().backward()
    assert empty.grad.shape == (0, 8)
    assert sgt.softmax(gate.to("meta")).is_meta


def test_mistakes_are_named_at_the_call(torch, sgt, normal):
    q, x, weight = normal(1, 2, 4, 32), normal(2, 6, 32), normal(40, 32)
    target, dense, resident = torch.full((2, 6), 40), normal(2, 6, 40), sgt.from_torch(weight)
    fused = partial(sgt.linear_cross_entropy, x, softcap=9.0)
    for error, message, call in [
        (sg.GradientError, "mask requires", lambda: sgt.attention(q, q, q, mask=normal(4, 4))),
        (sg.GradientError, "target requires", lambda: sgt.cross_entropy(dense, dense)),
        (sg.GradientError, "target requires", lambda: fused(weight, dense)),
        (sg.GradientError, "weight requires", lambda: fused(resident.requires_grad_(), target)),
        (sg.OutOfRangeError, "holds 40", lambda: sgt.cross_entropy(dense, target, reduction="none")),
        (sg.OutOfRangeError, "holds 40", lambda: fused(weight, target)),
        (sg.ArgumentError, "target holds", lambda: sgt.cross_entropy(dense, target << 32)),
        (sg.ArgumentError, "use 'tanh'", lambda: sgt.geglu(x, x, approximate="fast")),
        (sg.ArgumentError, "with a bias", lambda: fused(sgt.Linear(resident.detach(), normal(40)), target)),
        (sg.ArgumentTypeError, "x is torch.float64", lambda: sgt.softmax(x.double())),
        (sg.ArgumentTypeError, "weight is torch.int64", lambda: fused(target[0, 0], target)),
        (sg.ArgumentTypeError, "k is ndarray", lambda: sgt.attention(q, q.detach().numpy(), q)),
        (sg.ArgumentError, "dropout_p is 1.5", lambda: sgt.attention(q, q, q, dropout_p=1.5)),
        (sg.ArgumentTypeError, "window is bool", lambda: sgt.attention(q, q, q, window=True)),
    ]:
        with pytest.raises(error, match=message):
            call()
