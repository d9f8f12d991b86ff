"""Against outputs that ggml computed; vectors/README.md has the conventions."""

import json
from pathlib import Path

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.ops.adamw import packed_settings
from shadegrad.runtime.registry import OPS
from shadegrad.testing.arguments import widen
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


def gate_and_up(t, p):
    if "x" in t:
        halves = [t["x"][..., : t["x"].shape[-1] // 2], t["x"][..., t["x"].shape[-1] // 2 :]]
        return dict(zip(("up", "gate") if p["swapped"] else ("gate", "up"), halves, strict=True))
    return t


def rope(name, t, p):
    dims, base, factor = p["n_dims"], p["freq_base"], 1 / p["freq_scale"]
    frequencies, gain = sg.rope_frequencies(dims, base) / factor, 1.0
    if p["ext_factor"]:
        betas = {"beta_fast": p["beta_fast"], "beta_slow": p["beta_slow"]}
        frequencies, gain = sg.yarn_frequencies(
            dims, base, factor=factor, original_context=p["n_ctx_orig"], **betas
        )
    if "freq_factors" in t:
        frequencies = frequencies / t["freq_factors"].numpy()
    turned = {"x": t["x"]} if name == "rope" else {"grad": t["dy"]}
    inputs = turned | {"positions": t["pos"], "frequencies": sg.tensor(frequencies, device=t["pos"].device)}
    return name, inputs, {"interleaved": p["mode"] == "normal", "gain": gain * p["attn_factor"]}


def adamw(t, p):
    lr, beta1, beta2, eps, decay, c1, c2 = t["adamw_params"].numpy().tolist()
    inputs = {"weight": t["w"], "grad": t["grad"], "m": t["m"], "v": t["v"]}
    inputs["coefficients"] = sg.tensor([lr, c1, c2, 1], device=t["w"].device)
    settings = packed_settings(betas=(beta1, beta2), eps=eps, weight_decay=decay)
    return "adamw_step", inputs | {"settings": sg.tensor(settings, device=t["w"].device)}, {}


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
    "mul_mat_id": lambda t, p: ("linear_id", {"x": t["x"], "weight": t["w"], "ids": t["ids"]}, {}),
    "add_id": lambda t, p: ("add_id", t, {}),
    **{
        op: lambda t, p, form=form: ("geglu", gate_and_up(t, p), {"approximate": form})
        for op, form in GEGLU_FORMS.items()
    },
    "swiglu": lambda t, p: ("swiglu", gate_and_up(t, p), {}),
    "swiglu_oai": lambda t, p: ("swiglu_oai", t, p),
    "rms_norm": lambda t, p: ("rms_norm", t, p),
    "rms_norm_back": lambda t, p: ("rms_norm_backward", {"grad": t["dy"], "x": t["x"]}, p),
    "rope": lambda t, p: rope("rope", t, p),
    "rope_back": lambda t, p: rope("rope_backward", t, p),
    "opt_step_adamw": adamw,
}
PATHS = sorted(VECTORS.glob("*.npz"))


def ggmls_own_error(op, types):
    """What the README gives for the rounding inside ggml, and our own tolerance where it gives none."""
    if op in ("mul_mat", "mul_mat_id"):
        return {"f32": 1e-9, "f16": 1e-7}.get(types["w"], 3e-4)
    if op == "flash_attn_ext":
        return {"f32": 1e-9, "f16": 2e-5}.get(types["k"], 1e-4)
    return {"geglu": 2e-7, "geglu_quick": 2e-7, "rope": 1e-8, "rope_back": 1e-8}.get(op, 1e-9)


def listed(results):
    return [each for each in results if each is not None] if isinstance(results, tuple) else [results]


def test_the_vectors_are_all_there():
    assert len(PATHS) == 151


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
@pytest.mark.parametrize("backend", ["vulkan", pytest.param("webgpu", marks=pytest.mark.heavy)])
def test_vector(backend, path):
    device = sg.device(backend)
    with np.load(path) as file:
        meta, theirs = json.loads(str(file["meta"])), file["out"]
        later = [file[name] for name in meta["outputs"][1:]]
        tensors = {
            name: (sg.from_blocks if file[name].dtype == np.uint8 else sg.tensor)(file[name], kind, device)
            for name, kind in meta["types"].items()
        }
    name, inputs, options = CALLS[meta["op"]](tensors, meta["params"])
    assert meta["op"] in map(str.lower, (name, *OPS[name].aliases))
    arrays = {key: widen(value.numpy()) for key, value in inputs.items() if value is not None}
    results = [each.numpy() for each in listed(OPS[name].run(inputs, **options))]
    for got, want in zip(results, listed(OPS[name].reference(**arrays, **options)), strict=True):
        assert nmse(got, np.reshape(want, got.shape)) <= 1e-9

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
    for got, want in zip(results, [theirs, *later], strict=True):
        assert nmse(got, want.reshape(got.shape)) <= ggmls_own_error(meta["op"], meta["types"])
