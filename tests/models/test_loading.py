import hashlib
import importlib
import json
import re
import shutil
import struct
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ModelError, OutOfMemoryError
from shadegrad.models import architectures, weights
from shadegrad.models.export import write_gguf
from shadegrad.models.formats.gguf_reader import read_gguf
from shadegrad.models.formats.gguf_writer import as_field, write_file
from shadegrad.models.sources.opening import open_model
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.models.weights import upload_weights

Q = "model.layers.0.self_attn.q_proj.weight"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


def refused(model, cause):
    with pytest.raises(ModelError, match=re.escape(cause)):
        open_model(model)


def assert_same_model(a, b):
    assert a.description.layers == b.description.layers
    assert list(a.tensors) == list(b.tensors)
    for name, stored in a.tensors.items():
        np.testing.assert_array_equal(stored.read(), b.tensors[name].read(), name)


@pytest.fixture(scope="module")
def plain_gguf(plain_model, tmp_path_factory):
    return write_gguf(plain_model, tmp_path_factory.mktemp("gguf") / "plain.gguf", "f32").path


def rewrite(original, path, keys=None, names=None, architecture="llama"):
    """A copy with further keys, and with tensors under the new names that `names` maps to old ones."""
    file = read_gguf(original)
    fields = file.fields | {key: as_field(value) for key, value in (keys or {}).items()}
    tensors = file.tensors if names is None else {new: file.tensors[old] for new, old in names.items()}
    types = {name: stored.dtype for name, stored in tensors.items()}
    write_file(path, architecture, fields, tensors, types, model="copy")
    return path


def test_a_folder_comes_in_the_layout_of_gguf(plain_model):
    source, saved = open_model(plain_model), load_file(plain_model / "model.safetensors")
    assert source.description.interleaved
    rows = source.tensors["blk.0.attn_q.weight"].read()
    np.testing.assert_array_equal(rows[[0, 1, 2, 3, 32, 33]], saved[Q][[0, 16, 1, 17, 32, 48]])
    for name, stored in source.tensors.items():
        values = stored.read()
        if architectures.is_interleaved("llama", name):
            values = architectures.deinterleave_rows(values, 32)
        np.testing.assert_array_equal(values, saved.pop(architectures.transformers_name("llama", name)))
    assert not saved


def test_a_model_opens_without_a_tokenizer(changed_model):
    folder = changed_model()
    (folder / "tokenizer.json").unlink()
    source = open_model(folder)
    with pytest.raises(ModelError, match="tokenizer"):
        source.load_tokenizer()


def test_sharded_folders(plain_model, changed_model):
    folder = changed_model()
    saved = load_file(plain_model / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(saved)}
    for file in set(places.values()):
        save_file({name: saved[name] for name in saved if places[name] == file}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    assert_same_model(open_model(folder), open_model(plain_model))
    (folder / "part-1.safetensors").unlink()
    refused(folder, "part-1.safetensors is missing")
    index.write_text(json.dumps({"weight_map": {Q: "../elsewhere.safetensors"}}))
    refused(folder, "in the same folder")


def test_split_gguf_files_open_from_any_shard(plain_gguf, tmp_path):
    names, shards = list(read_gguf(plain_gguf).tensors), []
    for index in range(2):
        shards.append(tmp_path / f"m-0000{index + 1}-of-00002.gguf")
        keys = {"spl1t.count": 2, "spl1t.no": index}
        rewrite(plain_gguf, shards[-1], keys, {name: name for name in names[index::2]})
        # The writer drops the keys of a split, as it makes whole files.
        shards[-1].write_bytes(shards[-1].read_bytes().replace(b"spl1t", b"split"))
    for shard in shards:
        assert_same_model(open_model(shard), open_model(plain_gguf))
    shards[0].write_bytes(shards[1].read_bytes())
    refused(shards[1], "is not shard 1")
    shards[0].unlink()
    refused(shards[1], "m-00001-of-00002.gguf is missing")
    refused(shards[1].rename(tmp_path / "m.gguf"), "is one of 2 shards")


def test_a_tied_head_is_kept_only_if_it_differs(plain_model, changed_model):
    table = load_file(plain_model / "model.safetensors")["model.embed_tokens.weight"]
    for head, kept in [(None, False), (table, False), (table * 2, True)]:
        folder = changed_model({"lm_head.weight": head}, tie_word_embeddings=True)
        assert ("output.weight" in open_model(folder).tensors) == kept


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'; shadegrad supports only llama"),
        ({"model_type": ["llama"]}, "model_type is ['llama']"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.quant_method is 'awq'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_parameters": {"mrope_section": [4, 6, 6]}}, "rope_parameters.mrope_section"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 8}, "Llama has none"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "its own Python code"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000"),
        ({"head_dim": 2**40}, "head_dim is"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"num_key_value_heads": 3}, "must divide the 4 heads"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1."),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"vocab_size": 321}, "model.embed_tokens.weight has shape (320, 64)"),
        ({"tensors": {"lm_head.weight": None}}, "lacks the tensor lm_head.weight"),
        ({"tensors": {Q: np.zeros((128, 64), np.int8)}}, "tensor type I8"),
        ({"tensors": {Q: np.zeros((128, 64), np.uint8)}}, "tensor type u8"),
    ],
)
def test_bad_folders_are_refused(changed_model, keys, cause):
    refused(changed_model(**keys), cause)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data[:100], "truncated"),
        ("model.safetensors", lambda data: b"", "is empty"),
        ("model.safetensors", lambda data: LFS, "Git LFS pointer"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "its header claims"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[" * 10**5, "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
    ],
)
def test_damaged_files_in_a_folder_are_named(changed_model, file, change, cause):
    path = changed_model() / file
    path.write_bytes(change(path.read_bytes()))
    refused(path.parent, cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_an_editor(plain_model, changed_model, encoding):
    path = changed_model() / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert open_model(path.parent).description == open_model(plain_model).description


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ([], "", "has no config.json"),
        (["config.json"], "", "has no model.safetensors"),
        (["config.json", "pytorch_model.bin"], "", "pickle"),
        (["model.pt"], "model.pt", "pickle"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "is an adapter"),
        (["model.gguf"], "", "holds GGUF files"),
        (["model.safetensors"], "model.safetensors", "give its folder"),
        (["notes.txt"], "notes.txt", "is not a GGUF file"),
        ([], "absent", "no such file or folder"),
    ],
)
def test_what_is_not_a_model_is_named(tmp_path, files, given, cause):
    for file in files:
        (tmp_path / file).write_text("{}")
    refused(tmp_path / given, cause)


@pytest.mark.parametrize("name", ["models/smol.gguf", "./models/smol", "smol", "a/b/c", "~/absent-model"])
def test_a_mistyped_path_is_not_sent_to_the_hub(monkeypatch, name):
    monkeypatch.setattr("shadegrad.models.sources.opening.fetch_model", pytest.fail)
    refused(name, f"{name}: no such file or folder")


def put(data, at, kind, value):
    return data[:at] + struct.pack(kind, value) + data[at + struct.calcsize(kind) :]


def after(data, name):
    return data.index(name) + len(name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:1000], "is truncated"),
        (lambda data: LFS, "Git LFS pointer"),
        (lambda data: put(data, 4, "<I", 9), "version 9"),
        (lambda data: put(data, 4, ">I", 3), "big-endian"),
        (lambda data: put(data, 8, "<Q", 2**60), "tensors, and the limit"),
        (lambda data: put(data, 16, "<Q", 2**60), "keys, and the limit"),
        (lambda data: put(data, 24, "<Q", 2**60), "bytes, and the limit"),
        (
            lambda data: put(data, after(data, b"ggml.tokens") + 8, "<Q", 2**40),
            "items in tokenizer.ggml.tokens",
        ),
        (lambda data: put(data, after(data, b"token_embd.weight") + 4, "<Q", 2**60), "claims the shape"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 20, "<I", 10), "tensor type Q2_K"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 20, "<I", 999), "tensor type 999"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 24, "<Q", 32), "does not start where"),
    ],
)
def test_damaged_gguf_files_are_named(plain_gguf, tmp_path, change, cause):
    (tmp_path / "bad.gguf").write_bytes(change(plain_gguf.read_bytes()))
    refused(tmp_path / "bad.gguf", cause)


def test_any_damage_to_a_header_opens_or_is_a_model_error(plain_gguf, tmp_path):
    data, rng, refusals = plain_gguf.read_bytes(), np.random.default_rng(0), 0
    settings, tensors = data.index(b"tokenizer."), data.index(b"token_embd.weight")
    for at in [*rng.integers(0, settings, 150), *rng.integers(tensors, tensors + 1000, 50)]:
        (tmp_path / "bad.gguf").write_bytes(put(data, at, "B", rng.integers(256)))
        try:
            assert open_model(tmp_path / "bad.gguf").description.width == 64
        except ModelError:
            refusals += 1
    assert refusals > 100


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architecture": "mamba"}, "general.architecture is 'mamba'; shadegrad supports only llama"),
        ({"keys": {"general.type": "adapter"}}, "is an adapter"),
        ({"keys": {"llama.block_count": 2**31}}, "llama.block_count is 2147483648"),
        ({"keys": {"llama.expert_count": 8}}, "llama.expert_count is 8"),
        ({"keys": {"llama.attention.clamp_kqv": 8.0}}, "llama.attention.clamp_kqv"),
        ({"keys": {"llama.rope.dimension_count": 16}}, "llama.rope.dimension_count is 16"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "'longrope'"),
        ({"keys": {"llama.feed_forward_length": 96}}, "blk.0.ffn_gate.weight has shape (128, 64)"),
        ({"keys": {"llama.block_count": 1}}, "has the tensor blk.1."),
        ({"names": {"token_embd.weight": "token_embd.weight"}}, "lacks the tensor blk.0.attn_norm.weight"),
    ],
)
def test_bad_gguf_models_are_refused(plain_gguf, tmp_path, change, cause):
    refused(rewrite(plain_gguf, tmp_path / "bad.gguf", **change), cause)


def test_a_file_that_changes_after_opening_is_not_read(changed_model):
    source = open_model(changed_model())
    (source.folder / "model.safetensors").write_bytes(b"gone")
    with pytest.raises(ModelError, match="has changed"):
        source.tensors["output.weight"].read()


def test_old_and_new_spellings_agree(changed_model):
    def layers(**keys):
        return read_config(changed_model(**keys) / "config.json")[0].describe().layers

    yarn = {"factor": 4.0, "original_max_position_embeddings": 128}
    old = layers(rope_theta=5e5, rope_scaling=yarn | {"type": "yarn"})
    assert old == layers(rope_parameters=yarn | {"rope_type": "yarn", "rope_theta": 5e5})
    assert old[0].rope.gain == pytest.approx(1 + 0.1 * np.log(4))

    gemma, linear = {"model_type": "gemma3_text", "sliding_window": 8}, {"rope_type": "linear", "factor": 8}
    old = layers(
        **gemma, rope_theta=1e5, rope_local_base_freq=1e3, rope_scaling=linear, sliding_window_pattern=2
    )
    ropes = {"full_attention": linear | {"rope_theta": 1e5}, "sliding_attention": {"rope_theta": 1e3}}
    assert old == layers(**gemma, rope_parameters=ropes, layer_types=["sliding_attention", "full_attention"])
    assert [(each.mask, each.window, each.rope.frequencies[0]) for each in old] == [
        ("window", 8, 1),
        ("causal", None, 1 / 8),
    ]

    qwen = {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1}
    assert [each.window for each in layers(**qwen)] == [None, None]
    assert [each.window for each in layers(**qwen, use_sliding_window=True)] == [None, 8]
    assert [each.window for each in layers(model_type="mistral")] == [4096, 4096]
    assert [each.window for each in layers(model_type="mistral", sliding_window=None)] == [None, None]


def test_uploads_keep_stored_types(plain_model, changed_model, device):
    saved = load_file(plain_model / "model.safetensors")
    source = open_model(changed_model({name: each.astype(np.float16) for name, each in saved.items()}))
    for name, weight in upload_weights(source, device).items():
        assert weight.dtype == ("f32" if "norm" in name else "f16")
        np.testing.assert_array_equal(weight.numpy(), source.tensors[name].read())


def test_quantising_while_loading_equals_the_export(plain_model, tmp_path, device):
    file = open_model(write_gguf(plain_model, tmp_path / "q.gguf", "q4_0").path)
    exported = upload_weights(file, device)
    for name, weight in upload_weights(open_model(plain_model), device, quantize="Q4_0").items():
        assert weight.dtype == exported[name].dtype == file.tensors[name].dtype
        np.testing.assert_array_equal(weight.numpy(), exported[name].numpy())
    with pytest.raises(ArgumentError, match="q4_k"):
        upload_weights(file, device, quantize="q4_k")


def test_a_model_too_large_is_refused(plain_model, monkeypatch):
    device, source = sg.device("vulkan"), open_model(plain_model)
    pool, message = device._connection.pool, r"too large for .*: its weights take 558.3 kB"
    assert device._adapter.memory_bytes > 1 << 20
    with monkeypatch.context() as patch:
        patch.setattr(device, "_adapter", replace(device._adapter, kind="discrete", memory_bytes=1 << 30))
        with pytest.raises(OutOfMemoryError, match=message + " and its cache 1.1 GB"):
            upload_weights(source, device, reserved_bytes=1 << 30)
    pool.empty()
    before = pool.memory().in_use
    monkeypatch.setattr(pool, "capacity", before + 200_000)
    with pytest.raises(OutOfMemoryError, match=message + ", and .* are free"):
        upload_weights(source, device)
    monkeypatch.setattr(weights, "_free_bytes", lambda device: 1 << 40)
    with pytest.raises(OutOfMemoryError, match=message + ", and memory ran out") as caught:
        upload_weights(source, device)
    assert caught.traceback and pool.memory().in_use <= before


def test_the_hub_is_asked_once_and_only_for_what_is_needed(changed_model, python, tmp_path):
    repositories = {"good": changed_model(), "mamba": changed_model(model_type="mamba")}
    (repositories["good"] / "pytorch_model.bin").write_text("never fetched")
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            repository, name = self.path.split("/")[2], self.path.split("/")[-1]
            asked.append((repository, name))
            path = repositories.get(repository, tmp_path) / name
            data = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if data else 404)
            self.send_header(
                "X-Error-Code", "EntryNotFound" if repository in repositories else "RepoNotFound"
            )
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

    script = """
        import huggingface_hub
        from shadegrad.models.sources.opening import open_model
        def attempt(name):
            try:
                print(open_model(name, progress=False).load_tokenizer().encode("<|im_end|>"))
            except sg.Error as error:
                print(error)
        for name in ("own/good", "own/mamba", "own/typo"):
            attempt(name)
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        for name in ("own/good", "own/other"):
            attempt(name)
    """
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        places = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"}
        result = python(
            script, HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_OFFLINE="0", **places
        )
        server.shutdown()
    assert result.returncode == 0, result.stderr
    good, mamba, typo, again, offline = result.stdout.splitlines()
    assert good == again == "[2]"
    assert "model_type is 'mamba'" in mamba
    assert typo.startswith("own/typo is not a file or folder here, nor a model on Hugging Face")
    assert offline.startswith("own/other is not a file or folder here, and fetching it")
    assert not {("good", "pytorch_model.bin"), ("mamba", "model.safetensors")} & set(asked)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear"},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "truncate": False, "beta_fast": 4.0, "beta_slow": 2.0},
        {"rope_type": "yarn", "attention_factor": 1.5},
        {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 0.4},
    ],
)
def test_rope_equals_that_of_transformers(changed_model, rope):
    transformers = importlib.import_module("transformers")
    folder = changed_model(rope_scaling=rope | {"factor": 4.0, "original_max_position_embeddings": 128})
    config = transformers.AutoConfig.from_pretrained(folder)
    frequencies, gain = transformers.ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    ours = open_model(folder).description.layers[0].rope
    np.testing.assert_allclose(ours.frequencies, frequencies, rtol=1e-6)
    assert ours.gain == pytest.approx(gain)


@pytest.mark.heavy
@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_part_of_a_multimodal_gemma(tiny, tmp_path, prefix):
    text = json.loads((tiny("gemma3") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    saved = load_file(tiny("gemma3") / "model.safetensors")
    saved = {name.replace("model.", prefix, 1): each for name, each in saved.items()}
    save_file(saved | {"vision_tower.position_ids": np.arange(4)}, tmp_path / "model.safetensors")
    assert_same_model(open_model(tmp_path), open_model(tiny("gemma3")))


@pytest.mark.heavy
def test_mxfp4_experts_are_repacked_exactly(tiny, tmp_path):
    torch = importlib.import_module("torch")
    unpack = importlib.import_module("transformers.integrations.mxfp4").convert_moe_packed_tensors
    rng, packed = np.random.default_rng(0), load_file(tiny("gpt_oss") / "model.safetensors")
    plain = dict(packed)
    for name in [name for name in packed if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        scales = packed[name + "_scales"] = rng.integers(118, 126, (experts, outputs, inputs // 32), np.uint8)
        blocks = packed[name + "_blocks"] = rng.integers(0, 256, (*scales.shape, 16), np.uint8)
        plain[name] = unpack(torch.from_numpy(blocks), torch.from_numpy(scales)).float().numpy()
    for name, tensors in {"packed": packed, "plain": plain}.items():
        shutil.copytree(tiny("gpt_oss"), tmp_path / name)
        save_file(tensors, tmp_path / name / "model.safetensors")
    config = json.loads((tmp_path / "plain/config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "packed/config.json").write_text(json.dumps(config))
    wanted = open_model(tmp_path / "plain").tensors
    for model in (tmp_path / "packed", write_gguf(tmp_path / "packed", tmp_path / "q.gguf", "q8_0").path):
        for part in ("gate", "up", "down"):
            stored = open_model(model).tensors[name := f"blk.1.ffn_{part}_exps.weight"]
            assert stored.dtype == "mxfp4"
            values = gguf.dequantize(stored.read(), gguf.GGMLQuantizationType.MXFP4)
            np.testing.assert_array_equal(values, wanted[name].read())
