"""Against outputs that ggml computed; vectors/README.md has the conventions."""

import json
from pathlib import Path

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.runtime.registry import OPS
from shadegrad.testing.compare import nmse

VECTORS = Path(__file__).with_name("vectors")
GEGLU_FORMS = {"geglu": "tanh", "geglu_erf": "none", "geglu_quick": "quick"}


def uncycled(mask, like):
    """ggml repeats a mask cyclically, where we broadcast."""
    if mask is None:
        return None
    repeats = [
        1 if have == 1 else want // have for have, want in zip(mask.shape[:2], like.shape[:2], strict=True)
    ]
    return sg.tensor(np.tile(mask.numpy(), (*repeats, 1, 1)), device=mask.device)


def softmax(t, p):
    inputs = {"x": t["x"], "mask": uncycled(t.get("mask"), t["x"]), "sinks": t.get("sinks")}
    return "softmax", inputs, {"scale": p["scale"], "alibi_max_bias": p["max_bias"]}


def attention(t, p):
    options = {"scale": p["scale"], "alibi_max_bias": p["max_bias"], "softcap": p["logit_softcap"] or None}
    return "attention", t | {"mask": uncycled(t.get("mask"), t["q"])}, options


def geglu(t, p, form):
    if "x" in t:
        halves = [t["x"][..., : t["x"].shape[-1] // 2], t["x"][..., t["x"].shape[-1] // 2 :]]
        t = dict(zip(("up", "gate") if p["swapped"] else ("gate", "up"), halves, strict=True))
    return "geglu", t, {"approximate": form}


CALLS = {
    "soft_max_ext": softmax,
    "soft_max_ext_back": lambda t, p: (
        "softmax_backward",
        {"grad": t["dy"], "y": t["y"]},
        {"scale": p["scale"]},
    ),
    "flash_attn_ext": attention,
    "cross_entropy_loss": lambda t, p: ("cross_entropy", {"logits": t["logits"], "target": t["labels"]}, {}),
    "cross_entropy_loss_back": lambda t, p: (
        "cross_entropy_backward",
        {"grad": t["dloss"], "logits": t["logits"], "target": t["labels"]},
        {},
    ),
    "out_prod": lambda t, p: ("out_prod", {"a": t["a"], "b": t["b"].mT if p["b_transposed"] else t["b"]}, {}),
    "mul_mat": lambda t, p: ("linear", {"x": t["x"], "weight": t["w"]}, {}),
    **{op: lambda t, p, form=form: geglu(t, p, form) for op, form in GEGLU_FORMS.items()},
}
PATHS = [
    path
    for path in sorted(VECTORS.glob("*.npz"))
    if path.stem.partition("__")[0] in CALLS and not any(kind in path.stem for kind in ("mxfp4", "_K_"))
]


def ggmls_own_error(op, types):
    """What the README gives for the rounding inside ggml, and our own tolerance where it gives none."""
    if op == "mul_mat":
        return {"f32": 1e-9, "f16": 1e-7}.get(types["w"], 3e-4)
    if op == "flash_attn_ext":
        return {"f32": 1e-9, "f16": 2e-5}.get(types["k"], 1e-4)
    return 2e-7 if op in ("geglu", "geglu_quick") else 1e-9


def test_the_vectors_are_all_there():
    assert (len(list(VECTORS.glob("*.npz"))), len(PATHS)) == (151, 98)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_vector(device, path):
    with np.load(path) as file:
        meta, theirs = json.loads(str(file["meta"])), file["out"]
        tensors = {
            name: (sg.from_blocks if file[name].dtype == np.uint8 else sg.tensor)(file[name], kind, device)
            for name, kind in meta["types"].items()
        }
    name, inputs, options = CALLS[meta["op"]](tensors, meta["params"])
    ours = OPS[name].run(inputs, **options).numpy()
    arrays = {key: value.numpy().astype(np.float64) for key, value in inputs.items() if value is not None}
    assert nmse(ours, np.reshape(OPS[name].reference(**arrays, **options), ours.shape)) <= 1e-9

    if name == "attention":
        theirs = theirs.swapaxes(1, 2)
    elif name == "softmax":
        # ggml gives NaN for a row with nothing visible.
        theirs = np.nan_to_num(theirs)
    elif name == "cross_entropy_backward":
        # ggml takes every label row to sum to 1.
        logits, labels = arrays["logits"], arrays["target"]
        rows = labels[..., 0].size
        theirs = (
            theirs
            + OPS["softmax"].reference(logits) * (labels.sum(-1, keepdims=True) - 1) * arrays["grad"] / rows
        )
    assert nmse(ours, theirs.reshape(ours.shape)) <= ggmls_own_error(meta["op"], meta["types"])
