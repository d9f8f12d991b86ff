"""A wrong argument gets a message that names the op and the argument, before anything is dispatched."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.runtime.executors.eager import Eager

X, Q, KV = np.ones((2, 3)), np.ones((1, 4, 3, 8)), np.ones((1, 2, 5, 8))
WHOLE = np.ones((2, 3), int)


@pytest.mark.parametrize(
    ("call", "kind", "problem"),
    [
        (lambda: sg.softmax(WHOLE), TypeError, "softmax: x is i32; use f32"),
        (lambda: sg.softmax(None), TypeError, "softmax: .*'x'"),
        (lambda: sg.softmax(X, 2), ValueError, "softmax: axis is 2"),
        (lambda: sg.softmax(X, scale=np.nan), ValueError, "softmax: scale is nan"),
        (lambda: sg.softmax(X, scale=[1]), TypeError, "softmax: scale is"),
        (lambda: sg.softmax(X, mask=np.ones((3, 2))), ValueError, r"mask has shape \(3, 2\).*\(2, 3\)"),
        (lambda: sg.softmax(X, mask=WHOLE), TypeError, "mask is i32; use bool"),
        (lambda: sg.softmax(X, sinks=np.ones(2)), ValueError, "axis -3"),
        (lambda: sg.softmax(Q, 1, sinks=np.ones(4)), ValueError, "axis is -3"),
        (lambda: sg.softmax(Q, alibi_max_bias=8), ValueError, "additive mask"),
        (lambda: sg.softmax(Q, mask=Q > 0, alibi_max_bias=8), ValueError, "mask is boolean"),
        (lambda: sg.softmax_backward(X.T, X), ValueError, "softmax_backward: grad has shape"),
        (lambda: sg.attention(Q[0], KV, KV), ValueError, "attention: q has shape"),
        (lambda: sg.attention(Q, KV[..., :4], KV), ValueError, "k has shape"),
        (lambda: sg.attention(Q, KV, KV[:, :, :4]), ValueError, "v has shape"),
        (lambda: sg.attention(Q[:, :3], KV, KV), ValueError, "3 heads and k has 2"),
        (lambda: sg.attention(Q, KV, np.ones((1, 2, 5, 577))), ValueError, "577; the limit is 576"),
        (lambda: sg.attention(Q, KV, KV, sinks=np.ones(2)), ValueError, "one per head"),
        (lambda: sg.attention(Q, KV, KV, window=0), ValueError, "window is 0"),
        (lambda: sg.attention(Q, KV, KV, window=2.0), TypeError, "window is 2.0"),
        (lambda: sg.attention(Q, KV, KV, causal="no"), TypeError, "causal is 'no'"),
        (lambda: sg.attention(Q, KV, KV, softcap=-1), ValueError, "softcap is -1"),
        (lambda: sg.attention(Q, KV, KV, softcap=3e38), ValueError, "softcap is 3e"),
        (lambda: sg.attention(Q, KV, KV, kv_length=6), ValueError, "kv_length is 6; it must be from 0 to 5"),
        (lambda: sg.attention(Q, KV, KV, kv_length=np.ones(1)), TypeError, "kv_length is f32"),
        (lambda: sg.attention_backward(Q, Q, KV, KV, Q, Q), ValueError, "attention_backward: lse has shape"),
        (lambda: sg.write_cache(KV, KV, 0), TypeError, "cache is ndarray"),
        (
            lambda: sg.write_cache(sg.tensor(KV), KV[:, :, :2], 4),
            ValueError,
            "position is 4; it must be from 0 to 3",
        ),
        (lambda: sg.cross_entropy(X, WHOLE), ValueError, "cross_entropy: target has shape.*must be floats"),
        (lambda: sg.cross_entropy(X, np.ones(2)), ValueError, "must be integers"),
        (lambda: sg.cross_entropy(X, X, reduction="avg"), ValueError, "'mean' or 'sum' or 'none'"),
        (lambda: sg.cross_entropy(X, X, label_smoothing=1.5), ValueError, "from 0 to 1"),
        (lambda: sg.cross_entropy_backward(np.ones(2), X, X), ValueError, "grad has shape"),
        (lambda: sg.linear_cross_entropy(X, X, None), TypeError, "linear_cross_entropy: .*'target'"),
        (lambda: sg.sample(X, 0.5, top_p=None), TypeError, "sample: .*'top_p'"),
        (lambda: sg.geglu(X, X.T), ValueError, "geglu: up has shape"),
        (lambda: sg.geglu_backward(X, X, X, approximate="erf"), ValueError, "'tanh' or 'none' or 'quick'"),
        (lambda: sg.out_prod(X, X.T), ValueError, r"out_prod: a has shape \(2, 3\)"),
        (lambda: sg.out_prod(np.ones((2, 2, 3)), np.ones((3, 2, 3))), ValueError, "dividing"),
        (lambda: sg.out_prod(X, sg.quantize(np.ones((2, 32)), "q8_0")), TypeError, "b is q8_0"),
        (lambda: sg.linear(X, X, np.ones(3)), ValueError, "linear: bias has shape"),
        (lambda: sg.matmul(np.ones((4, 2, 3)), np.ones((2, 3, 2))), ValueError, "broadcast"),
        (
            lambda: sg.geglu(sg.tensor(X, device="vulkan"), sg.tensor(X, device="webgpu")),
            ValueError,
            "up is on webgpu:0",
        ),
    ],
)
def test_bad_argument(monkeypatch, call, kind, problem):
    monkeypatch.setattr(Eager, "run", None)
    with pytest.raises(kind, match=problem) as caught:
        call()
    assert isinstance(caught.value, sg.Error)


def test_arrays_go_to_the_device_of_the_tensors(device):
    result = sg.geglu(X, sg.tensor(X, "f16", device))
    assert (result.device, result.dtype) == (device, "f32")
