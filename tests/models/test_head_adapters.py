"""Adapters of the embedding and the head, on untied and tied bases."""

import importlib
import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from family_checks import TEXT, TOKENS, our_gradients, random_adapter
from model_fixtures import load_small
from model_judges import separate_loss, their_logits, transformers_model
from safetensors.numpy import load_file, save_file

import shadegrad as sg
from shadegrad.models import write_gguf
from shadegrad.models.adapters.files import read_adapter, write_gguf_adapter, write_peft_adapter
from shadegrad.models.adapters.peft_folder import CONFIG, WEIGHTS
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.sources.opening import open_model
from shadegrad.testing.compare import nmse
from shadegrad.train.loss import Saving
from shadegrad.train.rows.packing import Example, pack

BOTH = ("token_embd", "output")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TABLE, HEAD, SAVED = "model.embed_tokens", "lm_head", "base_model.model."


@pytest.fixture(scope="module")
def source(plain_model):
    return open_model(plain_model)


@pytest.fixture(scope="module")
def base(plain_model):
    return load_file(plain_model / "model.safetensors")


@pytest.fixture
def tied(changed_model):
    return changed_model({f"{HEAD}.weight": None}, tie_word_embeddings=True)


@pytest.fixture
def saved(source, tmp_path):
    """Our PEFT folder, with its tensors passed through a function and other keys in its config."""

    def save(change, **keys):
        write_peft_adapter(random_adapter(source, BOTH), source, tmp_path)
        tensors = {name.removeprefix(SAVED): each for name, each in load_file(tmp_path / WEIGHTS).items()}
        save_file({SAVED + name: each for name, each in change(tensors).items()}, tmp_path / WEIGHTS)
        (tmp_path / CONFIG).write_text(json.dumps(json.loads((tmp_path / CONFIG).read_text()) | keys))
        return tmp_path

    return save


def test_all_leaves_them_out_and_they_leave_the_layers_as_they_were(source):
    layers, more = (initial_weights(source, ["all", *x], 4, 8, 0).matrices for x in ((), BOTH))
    assert more.keys() - layers.keys() == set(BOTH)
    assert all(np.array_equal(more[name][0], a) for name, (a, _) in layers.items())


@pytest.mark.parametrize(("theirs", "ours"), [("lm_head", "output"), ("embed_tokens", "token_embd")])
def test_pefts_names_get_ours(source, theirs, ours):
    with pytest.raises(sg.ArgumentError, match=f"use {ours}$"):
        initial_weights(source, [theirs], 4, 8, 0)


def test_both_formats_keep_every_bit_in_the_layouts_that_others_expect(source, tmp_path):
    weights = random_adapter(source, BOTH)
    write_gguf_adapter(weights, source, tmp_path / "a.gguf")
    write_peft_adapter(weights, source, tmp_path)
    for path in (tmp_path / "a.gguf", tmp_path):
        assert read_adapter(path, source).flat().tobytes() == weights.flat().tobytes()
    (a, b), peft = weights.matrices["token_embd"], load_file(tmp_path / WEIGHTS)
    found = {each.name: each.data for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    for values, wanted in (
        (found["token_embd.weight.lora_a"], b),
        (found["token_embd.weight.lora_b"], a.T),
        (peft[f"{SAVED}{TABLE}.lora_embedding_A"], b.T),
        (peft[f"{SAVED}{TABLE}.lora_embedding_B"], a.T),
    ):
        np.testing.assert_array_equal(values, wanted)


@pytest.mark.parametrize("modules", [BOTH[:1], BOTH[1:], BOTH], ids=",".join)
def test_on_a_tied_base_each_changes_only_its_own_use(tied, base, changed_model, modules, tmp_path):
    source = open_model(tied)
    weights = random_adapter(source, modules)
    write_gguf_adapter(weights, source, tmp_path / "a.gguf")
    added = {name: 2 * b @ a for name, (a, b) in weights.matrices.items()}
    table = base[f"{TABLE}.weight"]
    merged = {
        f"{theirs}.weight": table + added.get(x, 0) for x, theirs in zip(BOTH, (TABLE, HEAD), strict=True)
    }
    wanted, model = (
        load_small(changed_model(merged)).logits(TOKENS),
        load_small(tied, lora=tmp_path / "a.gguf"),
    )
    assert nmse(model.logits(TOKENS), wanted) <= 1e-6
    if modules == BOTH:
        assert nmse(model.capture_step()(TOKENS[:1], [0]).numpy().ravel(), wanted[0]) <= 1e-6


@pytest.mark.parametrize(
    ("dtype", "copy_type"), [("f32", np.float32), ("f16", ml_dtypes.bfloat16), ("q4_0", np.float32)]
)
def test_a_saved_copy_must_be_the_bases(plain_model, base, saved, dtype, copy_type, tmp_path):
    source = open_model(write_gguf(plain_model, tmp_path / "m.gguf", dtype, progress=False).path)
    table, head = (base[f"{each}.weight"].astype(copy_type) for each in (TABLE, HEAD))
    copies = {f"{TABLE}.base_layer.weight": table, f"{HEAD}.weight": head}
    assert read_adapter(saved(lambda own: own | copies), source).matrices.keys() == set(BOTH)
    head[317] = head[5]
    with pytest.raises(sg.Error, match=r"lm_head\.weight differs from the base's .* token 317"):
        read_adapter(saved(lambda own: own | copies), source)
    copies[f"{TABLE}.base_layer.weight"] = np.concatenate([table, table[:2]])
    with pytest.raises(sg.Error, match=r"embed_tokens\.base_layer\.weight .* tokens were added"):
        read_adapter(saved(lambda own: own | copies), source)


def test_pefts_weight_tying_gives_the_head_the_embeddings_matrices(tied, saved):
    def without_head(own):
        return {name: each for name, each in own.items() if HEAD not in name}

    folder = saved(without_head, ensure_weight_tying=True, target_modules=[TABLE])
    found = read_adapter(folder, open_model(tied)).matrices
    assert all(map(np.array_equal, found["output"], found["token_embd"]))


@pytest.mark.parametrize(
    "renamed",
    [
        {"model.": "model.language_model."},
        {"model.": "language_model.model.", HEAD: f"language_model.{HEAD}"},
    ],
    ids=["transformers 5", "transformers 4"],
)
def test_the_names_of_multimodal_classes_are_read(source, saved, renamed):
    def rename(own):
        return {
            next(
                (new + name.removeprefix(old) for old, new in renamed.items() if name.startswith(old)), name
            ): x
            for name, x in own.items()
        }

    assert np.array_equal(read_adapter(saved(rename), source).flat(), random_adapter(source, BOTH).flat())


@pytest.mark.heavy
@pytest.mark.parametrize(("targets", "tying"), [(["embed_tokens", "lm_head"], False), (["lm_head"], True)])
def test_we_run_what_peft_saves_for_a_tied_base(tiny, targets, tying, tmp_path):
    peft, folder = importlib.import_module("peft"), tiny("gemma3")
    importlib.import_module("torch").manual_seed(0)
    options = {"target_modules": targets, "ensure_weight_tying": tying, "init_lora_weights": False}
    adapted = peft.get_peft_model(transformers_model(folder), peft.LoraConfig(r=4, lora_alpha=1, **options))
    adapted.save_pretrained(tmp_path)
    theirs = their_logits(adapted, TOKENS)
    assert nmse(load_small(folder).logits(TOKENS), theirs) > 1e-2
    assert nmse(load_small(folder, lora=tmp_path).logits(TOKENS), theirs) <= 1e-5


@pytest.mark.heavy
@pytest.mark.parametrize("module", BOTH)
def test_loss_and_gradients_are_pefts_with_one_alone_on_a_capped_tied_head(tiny, module, tmp_path):
    folder = tiny("gemma3", final_logit_softcapping=2.0)
    source, rows = open_model(folder), pack([Example(np.array(TOKENS), np.arange(45) > 9)], 64)
    write_peft_adapter(weights := random_adapter(source, [module]), source, tmp_path)
    peft = importlib.import_module("peft").PeftModel
    model = peft.from_pretrained(transformers_model(folder), tmp_path, is_trainable=True)
    (their_loss := separate_loss(model, rows)).backward()
    theirs = [each.grad.numpy() for each in model.parameters() if each.requires_grad]
    loss, ours = our_gradients(source, weights, rows, Saving.LAYERS)
    assert loss == pytest.approx(their_loss.item(), rel=1e-5)
    wanted = theirs if module == "output" else [each.T for each in reversed(theirs)]
    assert max(map(nmse, ours[module], wanted)) <= 1e-8


@pytest.mark.heavy
@pytest.mark.parametrize("module", BOTH)
def test_llama_cpp_fails_on_a_tied_base_as_a_run_says(tied, llama_results, module, tmp_path, monkeypatch):
    source = open_model(write_gguf(tied, tmp_path / "m.gguf", "f32", progress=False).path)
    write_gguf_adapter(random_adapter(source, [module]), source, tmp_path / "a.gguf")
    llama_results(tmp_path / "m.gguf", TEXT)
    monkeypatch.setenv("GGML_NO_BACKTRACE", "1")
    with pytest.raises(AssertionError):
        llama_results(tmp_path / "m.gguf", TEXT, "--lora", tmp_path / "a.gguf")
