import argparse
import json
import random

import gguf
import numpy as np
import pytest
from model_fixtures import LLAMA3, TINY, YARN, save_family
from model_judges import ONE_CORE

from shadegrad.cli import quantize
from shadegrad.core.dtypes import BF16, Q4_0
from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.models.description import settings
from shadegrad.models.export import TYPES, write_gguf
from shadegrad.models.formats.conversion import choose_types
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.sources.opening import open_model

DOWN = "model.layers.1.mlp.down_proj.weight"


def assert_same_description(a, b, but=()):
    """GGUF holds its numbers as f32."""
    first, second = ({k: v for k, v in settings(x).items() if not k.endswith(but)} for x in (a, b))
    assert first.keys() == second.keys()
    for key, value in first.items():
        assert second[key] == value or second[key] == pytest.approx(value, rel=1e-6, abs=0), key


@pytest.mark.parametrize("dtype", TYPES)
def test_the_gguf_library_reads_what_is_written(plain_model, tmp_path, dtype):
    source, written = open_model(plain_model), write_gguf(plain_model, tmp_path / "m.gguf", dtype)
    assert not written.notes
    assert list(tmp_path.iterdir()) == [written.path]
    for tensor in gguf.GGUFReader(written.path).tensors:
        head = tensor.name == "output.weight" and dtype.quantized
        assert tensor.tensor_type.name == (
            "F32" if "norm" in tensor.name else "Q8_0" if head else dtype.upper()
        )
        wanted = gguf.quantize(source.tensors[tensor.name].read(), tensor.tensor_type)
        assert tensor.data.tobytes() == wanted.tobytes()


def test_a_float_gguf_quantises_as_its_folder_does(plain_model, tmp_path):
    floats = write_gguf(plain_model, tmp_path / "f32.gguf", "f32").path
    direct, indirect = write_gguf(plain_model, tmp_path / "a.gguf"), write_gguf(floats, tmp_path / "b.gguf")
    assert direct.path.read_bytes() == indirect.path.read_bytes()
    with pytest.raises(ModelError, match="quantised already"):
        write_gguf(direct.path, tmp_path / "c.gguf", "q4_0")


def test_the_tokenizer_and_its_template_are_written(plain_model, tmp_path):
    ours = open_model(plain_model).load_tokenizer()
    written = open_model(write_gguf(plain_model, tmp_path / "m.gguf").path).load_tokenizer()
    assert written.chat_template == ours.chat_template
    assert written.encode("the café<|im_end|>") == ours.encode("the café<|im_end|>")


def test_types_are_chosen_as_llama_quantize_does():
    wanted = {
        "token_embd.weight": ((8, 64), "q8_0"),
        "blk.0.attn_q.weight": ((8, 64), "q4_0"),
        "blk.0.ffn_down.weight": ((64, 48), "f16"),
        "blk.0.ffn_gate_inp.weight": ((4, 64), "f32"),
        "blk.0.ffn_up_exps.weight": ((4, 64, 64), "q4_0"),
        "blk.0.ffn_up_exps.bias": ((4, 64), "f32"),
    }
    tensors = {name: Stored(BF16, shape, None) for name, (shape, _) in wanted.items()}
    assert choose_types(tensors, Q4_0) == {name: dtype for name, (_, dtype) in wanted.items()}


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 4}}, None),
        (
            {"rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}},
            None,
        ),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "attention_factor": 1.5}}, None),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 8}}, "--yarn-beta-fast 8"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "truncate": False}}, "llama.cpp rounds them"),
        ({"model_type": "mistral", "sliding_window": 8}, "differ after 8 tokens"),
    ],
)
def test_settings_survive(changed_model, tmp_path, keys, note):
    folder = changed_model(**keys)
    written = write_gguf(folder, tmp_path / "m.gguf")
    assert_same_description(open_model(written.path).description, open_model(folder).description)
    assert [note in each for each in written.notes] == [True] * bool(note)


ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 0.5},
    {"rope_type": "linear", "factor": 3.3},
    LLAMA3,
    YARN,
    YARN | {"factor": None, "truncate": False},
    YARN | {"factor": 1.0, "attention_factor": 1.3},
    YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 2.0, "mscale": 0.7, "mscale_all_dim": 0.4},
]
SETTINGS = {
    "rope_theta": [1e4, 123456.7],
    "rope_local_base_freq": [None, 777.0],
    "rms_norm_eps": [1e-6, 1e-3],
    "sliding_window": [8, 4096],
    "use_sliding_window": [True],
    "max_window_layers": [0, 2, 28],
    "sliding_window_pattern": [1, 2, 6],
    "layer_types": [None, None, ["full_attention"] * 3, ["full_attention", *["sliding_attention"] * 2]],
    "tie_word_embeddings": [False, True],
    "query_pre_attn_scalar": [32, 48],
    "final_logit_softcapping": [None, 30.0],
    "swiglu_limit": [7.0, 3.0],
    "num_experts_per_tok": [1, 2],
}


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gpt_oss"])
def test_every_family_is_written_as_it_was_read(tmp_path, model_type):
    rng, refused = random.Random(0), []
    for rope in ROPES * 2:
        keys = {key: rng.choice(values) for key, values in SETTINGS.items()}
        folder = save_family(tmp_path, model_type, rope_scaling=rope, **keys)
        try:
            first = write_gguf(folder, tmp_path / "a.gguf", "f32").path
        except ModelError as error:
            assert "lacks its rope scaling" in str(error)
            refused.append(rope)
            continue
        source = open_model(folder)
        for written in map(open_model, (first, write_gguf(first, tmp_path / "b.gguf", "f32").path)):
            ratio = source.hparams.attention_scale / written.hparams.attention_scale
            assert_same_description(source.description, written.description, but="mixer.scale")
            assert ratio == 1 or model_type == "gemma3_text"
            for name, stored in source.tensors.items():
                wanted = stored.read() * (ratio if "attn_q_norm" in name else 1)
                np.testing.assert_allclose(
                    written.tensors[name].read(), wanted, 1e-6, err_msg=json.dumps(keys)
                )
    lacking = {"llama": [], "mistral": [], "gemma3_text": [LLAMA3, *ROPES[-2:]]}.get(model_type, [LLAMA3])
    assert refused == lacking * 2


@pytest.mark.parametrize(("value", "dtype", "cause"), [(np.nan, "q8_0", "NaN"), (1e6, "f16", "too large")])
def test_a_failure_leaves_the_old_file(changed_model, tmp_path, value, dtype, cause):
    output = tmp_path / "m.gguf"
    output.write_text("old")
    with pytest.raises(ModelError, match=f"blk.1.ffn_down.weight holds .*{cause}"):
        write_gguf(changed_model({DOWN: np.full((64, 128), value, np.float32)}), output, dtype)
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_text() == "old"


def test_bad_outputs_are_refused(changed_model, tmp_path, monkeypatch):
    folder, link = changed_model(), tmp_path / "link.gguf"
    file = write_gguf(folder, tmp_path / "m.gguf", "f16").path
    link.symlink_to(file)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "hard.gguf").hardlink_to(folder / "tokenizer.json")
    (tmp_path / "dangling.gguf").symlink_to("absent/m.gguf")
    (folder / "tokenizer.model").write_text("not read here")
    for model, output, dtype, cause in [
        (file, file, "q8_0", "part of the model"),
        ("~/m.gguf", file, "q8_0", "part of the model"),
        (file, "~/m.gguf", "q8_0", "part of the model"),
        (folder, "~/hard.gguf", "q8_0", "part of the model"),
        (folder, folder / "tokenizer.model", "q8_0", "part of the model"),
        (folder, "~", "q8_0", "is not a file"),
        (folder, "~/dangling.gguf", "q8_0", "does not exist"),
        (file, link, "q8_0", "part of the model"),
        (folder, folder / "model.safetensors", "q8_0", "part of the model"),
        (folder, tmp_path, "q8_0", "is not a file"),
        (folder, tmp_path / "absent/m.gguf", "q8_0", "does not exist"),
        (folder, tmp_path / "k.gguf", "q4_k_m", "q4_k_m .* run llama-quantize"),
        (folder, tmp_path / "k.gguf", "IQ4_XS", "IQ4_XS .* run llama-quantize"),
        (folder, tmp_path / "k.gguf", "int4", "int4 .* use one of q8_0"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            write_gguf(model, output, dtype)
    assert write_gguf(folder, "~/home.gguf").path == tmp_path / "home.gguf"
    for _ in range(2):
        assert write_gguf(folder, folder / "beside.gguf").nbytes > 0


def test_the_command(changed_model, tmp_path, capsys):
    parser, folder = argparse.ArgumentParser(), changed_model(model_type="mistral")
    quantize.configure(parser)
    assert quantize.run(
        parser.parse_args([str(folder), "--type", "Q4_0", "--output", str(tmp_path / "m.gguf")])
    )
    printed = capsys.readouterr()
    assert printed.out.startswith(f"wrote {tmp_path / 'm.gguf'}")
    assert "sliding windows" in printed.err
    assert open_model(tmp_path / "m.gguf").tensors["blk.0.attn_q.weight"].dtype == "q4_0"


@pytest.mark.heavy
@pytest.mark.parametrize("name", TINY)
def test_llama_cpp_runs_and_splits_every_architecture(tiny, llama_cpp, tmp_path, name):
    path, session = write_gguf(tiny(name), tmp_path / "m.gguf", "q4_0").path, tmp_path / "session"
    options = ("-p", "the cat", "-n", 4, "-c", 64, "-no-cnv", "--ignore-eos", "--prompt-cache-all")
    llama_cpp("llama-completion", "-m", path, *options, "--prompt-cache", session, *ONE_CORE)
    prompt = open_model(path).load_tokenizer().encode("the cat")
    # After a magic number and a version come the tokens that it has read: all but the last that it made.
    count, *tokens = np.fromfile(session, np.int32, 1 + len(prompt), offset=8).tolist()
    assert (count, tokens) == (len(prompt) + 3, prompt)
    llama_cpp("llama-gguf-split", "--split-max-tensors", 9, path, tmp_path / "part")
    whole, split = open_model(path), open_model(max(tmp_path.glob("part-*")))
    assert whole.description == split.description
    for key, stored in whole.tensors.items():
        np.testing.assert_array_equal(stored.read(), split.tensors[key].read())


@pytest.mark.heavy
def test_what_llama_cpp_could_not_load_is_refused(tiny, tmp_path):
    with pytest.raises(ModelError, match="biases"):
        write_gguf(tiny("qwen3", attention_bias=True), tmp_path / "m.gguf")
    with pytest.raises(ModelError, match="heads that fill the width"):
        write_gguf(tiny("qwen2", num_attention_heads=4), tmp_path / "m.gguf")
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    with pytest.raises(ModelError, match="rope scaling"):
        write_gguf(tiny("qwen3", rope_parameters=scaling), tmp_path / "m.gguf")


@pytest.mark.heavy
def test_smollm2_gets_the_blocks_that_llama_quantize_gives_it(smollm2_gguf, llama_cpp, tmp_path):
    llama_cpp("llama-quantize", smollm2_gguf("bf16"), tmp_path / "theirs.gguf", "q4_0", 1)
    ours, theirs = open_model(smollm2_gguf("q4_0")), open_model(tmp_path / "theirs.gguf")
    assert ours.tensors["token_embd.weight"].dtype == "q8_0"
    for name, stored in ours.tensors.items():
        assert np.array_equal(stored.read(), theirs.tensors[name].read()), name
