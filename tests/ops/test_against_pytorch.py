"""Values and gradients against PyTorch's autograd in float64."""

import importlib

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.testing.compare import nmse

pytestmark = pytest.mark.heavy
LOWEST = np.finfo(np.float32).min


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def leaves(torch, *arrays):
    return [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]


@pytest.mark.parametrize("approximate", ["tanh", "none", "quick"])
def test_geglu(torch, device, approximate):
    gate, up, grad = draw(*[(16, 256)] * 3)
    a, b = leaves(torch, 3 * gate, up)
    gelu = (
        a * torch.sigmoid(1.702 * a)
        if approximate == "quick"
        else torch.nn.functional.gelu(a, approximate=approximate)
    )
    (gelu * b).backward(torch.tensor(grad))
    gate = sg.tensor(3 * gate, device=device)
    ours = [
        sg.geglu(gate, up, approximate=approximate),
        *sg.geglu_backward(grad, gate, up, approximate=approximate),
    ]
    for got, want in zip(ours, [gelu * b, a.grad, b.grad], strict=True):
        assert nmse(got.numpy(), want.detach().numpy()) <= 1e-9


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("dense", [False, True])
def test_cross_entropy(torch, device, reduction, smoothing, dense):
    logits, labels, grad = draw((9, 1000), (9, 1000), (9,) if reduction == "none" else ())
    target = np.abs(labels) / 500 if dense else np.array([0, 999, 7, 3, 7, 500, 1, 2, 7])
    options = {"reduction": reduction, "label_smoothing": smoothing} | ({} if dense else {"ignore_index": 7})
    (x,) = leaves(torch, logits)
    loss = torch.nn.functional.cross_entropy(
        x, torch.tensor(target.astype(float if dense else int)), **options
    )
    loss.backward(torch.tensor(grad))
    logits = sg.tensor(logits, device=device)
    assert nmse(sg.cross_entropy(logits, target, **options).numpy(), loss.detach().numpy()) <= 1e-9
    assert nmse(sg.cross_entropy_backward(grad, logits, target, **options).numpy(), x.grad.numpy()) <= 1e-9


def attend(torch, q, k, v, sinks, mask, window=None, softcap=None, alibi_max_bias=0.0, kv_length=None):
    heads, queries, keys = q.shape[1], q.shape[2], kv_length or k.shape[2]
    k, v = (each[:, :, :keys].repeat_interleave(heads // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / q.shape[3] ** 0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    slopes = 2.0 ** (-alibi_max_bias * torch.arange(1, heads + 1, dtype=torch.float64) / heads)
    scores = scores + slopes[:, None, None] * torch.tensor(mask[:, :keys])
    if window:
        behind = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
        scores = scores.masked_fill((behind < 0) | (behind >= window), -np.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return scores.softmax(3)[..., :keys] @ v


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 50, "softcap": 3.0, "alibi_max_bias": 8.0, "kv_length": 120}],
    ids=["plain", "all"],
)
def test_attention_with_rows_padded_by_the_lowest_float(torch, device, schedule, with_sinks, options):
    q, k, v, grad, sinks, mask = draw(
        (2, 4, 70, 32), (2, 2, 130, 32), (2, 2, 130, 32), (2, 4, 70, 32), (4,), (70, 130)
    )
    mask[:20], mask[:, :9] = LOWEST, LOWEST
    theirs = leaves(torch, q, k, v, sinks)
    expected = attend(torch, *theirs[:3], theirs[3] if with_sinks else None, mask, **options)
    expected.backward(torch.tensor(grad))

    options = options | {"mask": sg.tensor(mask, device=device), "sinks": sinks if with_sinks else None}
    out, lse = sg.attention(q, k, v, return_lse=True, **options)
    assert nmse(out.numpy(), expected.detach().numpy()) <= 1e-9
    for got, leaf in zip(sg.attention_backward(grad, q, k, v, out, lse, **options), theirs, strict=True):
        assert got is leaf.grad is None or nmse(got.numpy(), leaf.grad.numpy()) <= 1e-8


@pytest.mark.parametrize("through_result", [False, True])
def test_gradients_through_lse_of_packed_examples(torch, device, through_result):
    *arrays, grad, grad_lse = draw(
        (1, 4, 70, 32), (1, 2, 70, 32), (1, 2, 70, 32), (4,), (1, 4, 70, 32), (1, 4, 70)
    )
    bounds = np.repeat([(0, 40), (40, 41), (41, 70)], [40, 1, 29], 0)
    ours = q, k, v, sinks = [sg.tensor(each, device=device, requires_grad=True) for each in arrays]
    out, lse = sg.attention(q, k, v, sinks=sinks, causal=True, bounds=bounds, return_lse=True)
    loss = (lse * grad_lse).sum()
    (loss + (out * grad).sum() if through_result else loss).backward()

    theirs = q, k, v, sinks = leaves(torch, *arrays)
    hidden = torch.tensor((bounds[:, :1] != bounds[:, 0]) | ~np.tri(70, dtype=bool))
    scores = (q @ k.repeat_interleave(2, 1).mT / 32**0.5).masked_fill(hidden, -np.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(1, 4, 70, 1)], 3)
    out = scores.softmax(3)[..., :70] @ v.repeat_interleave(2, 1)
    torch.autograd.backward(
        [out, scores.logsumexp(3)], [torch.tensor(grad * through_result), torch.tensor(grad_lse)]
    )
    for got, want in zip(ours, theirs, strict=True):
        assert nmse(got.grad.numpy(), want.grad.numpy()) <= 1e-9


@pytest.mark.parametrize("interleaved", [False, True])
def test_norm_rope_and_swiglu(torch, device, interleaved):
    *arrays, grad = draw((2, 5, 3, 16), (16,), (2, 5, 3, 16), (2, 5, 3, 16))
    arrays[2][0, 0, 0, :2] = 1.5, -1.5
    positions, frequencies = np.arange(10).reshape(2, 5) * 20000, sg.rope_frequencies(16)

    ours = x, weight, up = [sg.tensor(each, device=device, requires_grad=True) for each in arrays]
    turned = sg.rope(
        sg.rms_norm(x, weight, eps=0.01), positions, frequencies, interleaved=interleaved, gain=1.2
    )
    result = sg.swiglu(sg.swiglu_oai(turned, up, limit=1.5), x)
    result.backward(grad)

    theirs = x, weight, up = leaves(torch, *arrays)
    normed = torch.nn.functional.rms_norm(x, [16], weight, 0.01)
    pairs = normed.unflatten(-1, (8, 2)) if interleaved else normed.unflatten(-1, (2, 8)).mT
    by = torch.tensor(1.2 * np.exp(1j * positions[..., None, None] * frequencies))
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * by)
    gate = (pairs if interleaved else pairs.mT).flatten(-2).clamp(max=1.5)
    expected = torch.nn.functional.silu(gate * torch.sigmoid(1.702 * gate) * (up.clamp(-1.5, 1.5) + 1)) * x
    expected.backward(torch.tensor(grad))

    assert nmse(result.numpy(), expected.detach().numpy()) <= 1e-9
    for got, want in zip(ours, theirs, strict=True):
        assert nmse(got.grad.numpy(), want.grad.numpy()) <= 1e-9
