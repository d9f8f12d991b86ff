"""Adapters of experts, and of projections that one format fuses and the other keeps apart."""

import importlib
import json

import numpy as np
import pytest
from expert_files import DENSE_LAYER, QWEN3_MOE, fused_gguf
from family_checks import TOKENS, load, random_adapter
from model_fixtures import save_family, save_tiny
from model_judges import their_logits, transformers_model
from safetensors.numpy import load_file, save_file

from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.models.adapters.files import read_adapter, write_gguf_adapter, write_peft_adapter
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.adapters.peft_folder import CONFIG, WEIGHTS
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.sources.opening import open_model
from shadegrad.testing.compare import nmse

EXPERTS = "base_model.model.model.layers.1.mlp.experts"
GATE, UP, DOWN = (f"blk.1.ffn_{each}_exps" for each in ("gate", "up", "down"))
SHAPES = {"gate_proj": (128, 64), "up_proj": (128, 64), "down_proj": (64, 128)}


def tiny_source(folders, model_type, **config):
    return open_model(save_family(folders.mktemp(model_type), model_type, shrunk=False, **config))


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    return tiny_source(tmp_path_factory, "qwen3_moe", **QWEN3_MOE | DENSE_LAYER)


@pytest.fixture(scope="module")
def fused(apart, tmp_path_factory):
    return open_model(fused_gguf(apart.folder, tmp_path_factory.mktemp("fused")))


@pytest.fixture(scope="module")
def interleaved(tmp_path_factory):
    return tiny_source(tmp_path_factory, "gpt_oss", num_local_experts=4, num_experts_per_tok=2)


def added(weights):
    """What each projection gains, with the experts' gate and up apart. Zeros are left out."""
    sums = {name: weights.alpha / b.shape[-1] * b @ a for name, (a, b) in weights.matrices.items()}
    for name in [name for name in sums if "gate_up" in name]:
        sums[name.replace("_up", "")], sums[name.replace("gate_", "")] = np.split(sums.pop(name), 2, 1)
    return {name: values for name, values in sums.items() if values.any()}


def assert_adds(weights, wanted):
    found = added(weights)
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert nmse(found[name], values) <= 1e-12, name


def save_peft(folder, pairs, **keys):
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | keys))
    tensors = {
        f"{module}.lora_{letter}.weight": np.ascontiguousarray(values, np.float32)
        for module, pair in pairs.items()
        for letter, values in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / WEIGHTS)
    return folder


def linears_of_each_expert():
    rng = np.random.default_rng(0)
    return {
        f"{EXPERTS}.{index}.{linear}": (rng.normal(0, 0.1, (4, cols)), rng.normal(0, 0.3, (rows, 4)))
        for index in range(4)
        for linear, (rows, cols) in SHAPES.items()
    }


@pytest.mark.parametrize("base", ["apart", "fused", "interleaved"])
@pytest.mark.parametrize("modules", ["all,ffn_gate_inp", "ffn_up", "ffn_down"])
def test_a_round_trip_through_peft_keeps_every_bit(request, base, modules, tmp_path):
    source = request.getfixturevalue(base)
    weights = random_adapter(source, modules.split(","))
    write_peft_adapter(weights, source, tmp_path)
    found = read_adapter(tmp_path, source)
    assert (found.alpha, found.matrices.keys()) == (weights.alpha, weights.matrices.keys())
    assert found.flat().tobytes() == weights.flat().tobytes()


@pytest.mark.parametrize("write", [write_peft_adapter, write_gguf_adapter])
def test_an_adapter_fits_whether_gate_and_up_are_fused_or_apart(apart, fused, write, tmp_path):
    uneven = random_adapter(apart)
    a, b = uneven.matrices[GATE]
    uneven.matrices[GATE] = a[:, :3], b[..., :3]
    cases = (apart, uneven), (apart, random_adapter(apart, ["ffn_up"])), (fused, random_adapter(fused))
    for source, weights in cases:
        write(weights, source, tmp_path / "adapter")
        for base in (apart, fused):
            assert_adds(read_adapter(tmp_path / "adapter", base), added(weights))


def test_the_rank_doubles_only_if_gate_and_up_differ_in_a(apart, tmp_path):
    weights = random_adapter(apart, ["attn_q", "ffn_gate_exps", "ffn_up_exps"])
    for rank in (8, 4):
        write_peft_adapter(weights, apart, tmp_path)
        assert load_file(tmp_path / WEIGHTS)[f"{EXPERTS}.lora_A.weight"].shape == (4 * rank, 64)
        assert_adds(read_adapter(tmp_path, apart), added(weights))
        weights.matrices[UP] = weights.matrices[GATE][0], weights.matrices[UP][1]


def test_an_untrained_adapter_keeps_its_projections(apart, tmp_path):
    weights = initial_weights(apart, ["all"], 4, 8, 0)
    write_peft_adapter(weights, apart, tmp_path)
    found = read_adapter(tmp_path, apart).matrices
    assert found.keys() == weights.matrices.keys()
    assert all(a.any() and not b.any() for a, b in found.values())


def test_a_lora_on_each_experts_own_linear(apart, fused, tmp_path):
    """One expert has none, and one a rank and an alpha of its own."""
    pairs, odd = linears_of_each_expert(), f"{EXPERTS}.2.up_proj"
    del pairs[f"{EXPERTS}.0.gate_proj"]
    pairs[odd] = pairs[odd][0][:2], pairs[odd][1][:, :2]
    patterns = {"rank_pattern": {"2.up_proj": 2}, "alpha_pattern": {"2.up_proj": 3}}
    save_peft(tmp_path, pairs, target_modules=list(SHAPES), **patterns)
    wanted = {f"blk.1.ffn_{name[:-5]}_exps": np.zeros((4, *shape)) for name, shape in SHAPES.items()}
    for module, (a, b) in pairs.items():
        *_, index, linear = module.split(".")
        wanted[f"blk.1.ffn_{linear[:-5]}_exps"][int(index)] = (1.5 if module == odd else 2) * b @ a
    for base in (apart, fused):
        assert_adds(read_adapter(tmp_path, base), wanted)


@pytest.mark.parametrize(
    ("model_type", "hidden", "version", "swapped"),
    [
        ("qwen3_moe", 128, "0.22.0", True),
        ("qwen3_moe", 128, None, False),
        ("qwen3_moe", 64, None, True),
        ("qwen3_moe", 64, "0.18.1", True),
        ("qwen3_moe", 64, "0.19.0", True),
        ("qwen3_moe", 64, "0.19.1", False),
        ("gpt_oss", 64, None, False),
        ("gpt_oss", 64, "0.19.0", True),
    ],
)
def test_earlier_pefts_swapped_inputs_and_outputs(tmp_path_factory, model_type, hidden, version, swapped):
    """The shapes show it. Where the experts are square, the version does."""
    sizes = {"moe_intermediate_size": hidden, "intermediate_size": hidden}
    source, rng = tiny_source(tmp_path_factory, model_type, **QWEN3_MOE | sizes), np.random.default_rng(0)
    rows, cols = (hidden, 64) if swapped else (64, hidden)
    a, b = rng.standard_normal((4, 4, cols)), rng.standard_normal((rows, 4, 4))
    pairs = {EXPERTS: (a.reshape(16, -1), b.reshape(-1, 16))}
    keys = {"target_parameters": ["experts.down_proj"], "peft_version": version}
    found = read_adapter(save_peft(tmp_path_factory.mktemp("peft"), pairs, **keys), source)
    assert_adds(found, {DOWN: 2 * np.einsum("ore,eri->" + ("eio" if swapped else "eoi"), b, a)})


@pytest.mark.parametrize(
    ("module", "ranks", "targets", "cause"),
    [
        (EXPERTS, 16, [], "experts has matrices, but .* lacks them in target_parameters"),
        (EXPERTS, 6, ["down_proj"], "6 ranks in all, but the base has 4 experts"),
        (EXPERTS, 32, ["down_proj"], "experts.down_proj has rank 8, but .* says 4"),
        (EXPERTS, 16, ["gate_up_proj"], "experts.lora_A.weight has shape"),
        (EXPERTS + ".base_layer", 16, ["down_proj"], "base_layer.lora_A.weight is not"),
        (EXPERTS + ".4.down_proj", 4, [], "experts.4.down_proj.lora_A.weight is not"),
    ],
)
def test_matrices_that_fit_no_experts_are_refused(apart, tmp_path, module, ranks, targets, cause):
    save_peft(tmp_path, {module: (np.ones((ranks, 128)), np.ones((64, ranks)))}, target_parameters=targets)
    with pytest.raises(ModelError, match=cause):
        read_adapter(tmp_path, apart)


def test_modules_pick_whatever_does_their_job(apart, fused):
    def picked(source, module):
        return set(initial_weights(source, [module], 4, 8, 0).matrices)

    assert picked(apart, "ffn_gate") == {"blk.0.ffn_gate", GATE}
    assert picked(fused, "ffn_gate") == {"blk.0.ffn_gate", "blk.1.ffn_gate_up_exps"}
    assert picked(apart, "ffn_gate_inp") == {"blk.1.ffn_gate_inp"}
    assert len(picked(apart, "all")) == 14
    for module, advice in (
        ("gate_up_proj", "ffn_gate_exps,ffn_up_exps$"),
        ("router", "attn_q, .* ffn_gate_inp"),
    ):
        with pytest.raises(ArgumentError, match=f"has '{module}'; use {advice}"):
            picked(apart, module)


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    qwen = save_tiny(tmp_path_factory.mktemp("qwen"), "qwen3_moe", **QWEN3_MOE)
    return {"qwen3_moe": qwen, "gpt_oss": tiny("gpt_oss")}


def assert_peft_agrees(folder, adapter):
    base = transformers_model(folder)
    plain = their_logits(base, TOKENS)
    theirs = their_logits(importlib.import_module("peft").PeftModel.from_pretrained(base, adapter), TOKENS)
    assert nmse(plain, theirs) > 1e-3
    assert nmse(load(folder, lora=adapter).logits(TOKENS), theirs) <= 1e-5


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_peft_loads_an_adapter_of_some_experts_and_a_router(saved, name, tmp_path):
    source = open_model(saved[name])
    matrices = random_adapter(source, ["all", "ffn_gate_inp"]).matrices
    kept = ("blk.0.ffn_down_exps", "blk.1.ffn_gate_inp", GATE, UP)
    write_peft_adapter(LoraWeights(8, {each: matrices[each] for each in kept}), source, tmp_path)
    assert_peft_agrees(saved[name], tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_we_load_experts_that_peft_trained(saved, name, tmp_path):
    peft, torch = importlib.import_module("peft"), importlib.import_module("torch")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=4,
        use_rslora=True,
        target_modules=["q_proj"],
        target_parameters=["mlp.experts.down_proj", "1.mlp.experts.gate_up_proj"],
        alpha_pattern={"gate_up_proj": 7},
    )
    model, tokens = peft.get_peft_model(transformers_model(saved[name]), config), torch.tensor([TOKENS])
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.05)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path)
    assert_peft_agrees(saved[name], tmp_path)


@pytest.mark.heavy
def test_peft_reads_a_lora_on_each_expert_as_we_do(saved, tmp_path):
    pairs = linears_of_each_expert()
    pairs |= {module.replace("layers.1", "layers.0"): pair for module, pair in pairs.items()}
    assert_peft_agrees(saved["qwen3_moe"], save_peft(tmp_path, pairs, target_modules=list(SHAPES)))
