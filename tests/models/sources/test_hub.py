"""Fetching, from a hub on loopback that answers only what a download needs, and whose 404 names no cause."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import gguf
import huggingface_hub.constants
import pytest
from model_fixtures import TEMPLATE, assert_refused, assert_same_model
from safetensors.numpy import load_file, save_file

from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.models import write_gguf
from shadegrad.models.formats.gguf_reader import read_gguf
from shadegrad.models.sources.opening import open_model
from shadegrad.train import finetune

COMMIT, MODEL = "a" * 40, "own/model"
INDEX = "model.safetensors.index.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, steps = self.server, [unquote(each) for each in urlsplit(self.path).path.split("/")[1:]]
        server.asked.append(self.path)
        if server.down:
            return self.send_error(403)
        owner, name, kind, revision, *rest = [*steps[2 * (steps[0] == "api") :], "", ""]
        folders = {COMMIT: server.folder} | server.commits
        commit = server.refs.get(revision, revision)
        if f"{owner}/{name}" != MODEL or commit not in folders:
            return self.send_error(404)
        folder = folders[commit]
        files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        files |= server.extra
        if kind == "tree":
            oids = {x: hashlib.sha1(files[x]).hexdigest() for x in files}
            tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": oids[x]} for x in files]
            data = json.dumps(tree).encode()
        elif kind == "resolve":
            data = files.get(name := "/".join(rest[:-2]))
            server.fetched.add(name)
        else:
            data = json.dumps({"id": MODEL, "sha": commit}).encode()
        if data is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", len(data))
        self.end_headers()
        return self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(changed_model, tmp_path, monkeypatch):
    """Serves `hub.folder` as own/model, to a client with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.fetched, server.down = changed_model(), [], set(), False
        server.refs, server.commits, server.extra = {"main": COMMIT}, {}, {}
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def move_template_to_its_own_file(folder):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_text(config.pop("chat_template"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text("{}")


def forget_listing(snapshot):
    """As in a cache that was filled file by file."""
    cache = shutil.copytree(snapshot.parents[2], snapshot.parents[3] / "copy", symlinks=True)
    shutil.rmtree(cache / snapshot.parents[1].name / "trees")
    huggingface_hub.constants.HF_HUB_CACHE = str(cache)


def test_only_what_is_needed_is_fetched_and_only_once(hub, plain_model):
    for name in ("pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "onnx/config.json"):
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text("never fetched")
    assert_same_model(open_model(MODEL), open_model(plain_model))
    assert hub.fetched == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    hub.asked.clear()
    assert open_model(MODEL).load_tokenizer().chat_template == TEMPLATE
    assert not hub.asked


def test_a_single_file_counts_for_more_than_a_stale_index(hub, plain_model):
    (hub.folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "gone.safetensors"}}))
    for model in (MODEL, hub.folder):
        assert_same_model(open_model(model), open_model(plain_model))
    huggingface_hub.snapshot_download(MODEL)
    hub.down = True
    assert_same_model(open_model(MODEL), open_model(plain_model))


def test_shards(hub, plain_model):
    saved = load_file(plain_model / "model.safetensors")
    (hub.folder / "model.safetensors").rename(hub.folder / "other.safetensors")
    places = {name: f"part[{index % 2}].safetensors" for index, name in enumerate(saved)}
    (hub.folder / INDEX).write_text(json.dumps({"weight_map": places}))
    for file in set(places.values()):
        save_file({name: saved[name] for name in saved if places[name] == file}, hub.folder / file)
    source = open_model(MODEL)
    assert_same_model(source, open_model(plain_model))
    assert "other.safetensors" not in hub.fetched
    (source.folder / "part[1].safetensors").unlink()
    assert_same_model(open_model(MODEL), open_model(plain_model))
    for folder in (source.folder, hub.folder):
        (folder / "part[1].safetensors").unlink()
    assert_refused(MODEL, "lacks the shard part[1].safetensors")


@pytest.mark.parametrize(("listed", "cause"), [(True, "lacks"), (False, "may lack")])
def test_a_partly_filled_cache_is_completed(hub, tmp_path, listed, cause):
    move_template_to_its_own_file(hub.folder)
    snapshot = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    if not listed:
        forget_listing(tmp_path / snapshot)
    hub.down = True
    assert_refused(MODEL, f"The cache {cause} chat_template.jinja")
    hub.down = False
    assert open_model(MODEL).load_tokenizer().chat_template == TEMPLATE


@pytest.mark.parametrize("listed", [True, False])
def test_a_complete_cache_works_offline(hub, tmp_path, listed):
    move_template_to_its_own_file(hub.folder)
    snapshot = huggingface_hub.snapshot_download(MODEL)
    if not listed:
        forget_listing(tmp_path / snapshot)
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    assert open_model(MODEL).load_tokenizer().chat_template == TEMPLATE
    assert_refused("own/other", "own/other is not a file or folder here, and fetching it")


def test_a_processors_config_is_missed_only_by_a_model_without_another_template(hub):
    (hub.folder / "processor_config.json").write_text('{"chat_template": "processor"}')
    folder = open_model(MODEL).folder
    (folder / "processor_config.json").unlink()
    hub.asked.clear()
    assert open_model(MODEL).load_tokenizer().chat_template == TEMPLATE
    assert not hub.asked
    (folder / "tokenizer_config.json").write_text("{}")
    assert open_model(MODEL).load_tokenizer().chat_template == "processor"


def test_what_cannot_run_is_refused_before_its_weights_come(hub, changed_model):
    assert_refused("own/typo", "own/typo is not a file or folder here, nor a model on Hugging Face")
    assert_refused("own/a--b", "nor a valid Hugging Face id")
    hub.folder = changed_model(model_type="mamba")
    assert_refused(MODEL, "model_type is 'mamba'")
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    assert_refused(MODEL, "pickle")
    assert hub.fetched == {"config.json"}


@pytest.fixture(scope="module")
def model_file(plain_model, tmp_path_factory):
    return write_gguf(plain_model, tmp_path_factory.mktemp("gguf") / "m.gguf", "f32", progress=False).path


def save_split(model_file, path):
    whole = read_gguf(model_file)
    path.parent.mkdir(parents=True)
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=len(whole.tensors) // 2 + 1)
    for key, field in whole.fields.items():
        if key != "general.architecture":
            writer.add_key_value(key, *field)
    for name, stored in whole.tensors.items():
        writer.add_tensor(name, stored.read())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


SHARDS = [f"Q8_0/m-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]


@pytest.fixture
def quants(hub, model_file, tmp_path):
    """The hub, with a repository of GGUF files."""
    hub.folder = tmp_path / "quants"
    save_split(model_file, hub.folder / "Q8_0/m-Q8_0.gguf")
    for name in ("m-Q4_K_M", "m-Q4_K_S", "m-UD-Q4_K_XL", "m-BF16", "mmproj-F16", "imatrix", "a b[1].q2_k"):
        shutil.copy(model_file, hub.folder / f"{name}.gguf")
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    return hub


@pytest.mark.parametrize(
    ("given", "files"),
    [
        ("own/model:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("hf.co/own/model:q4_k_xl", ["m-UD-Q4_K_XL.gguf"]),
        ("own/model:Q8_0", SHARDS),
        (f"own/model/{SHARDS[1]}", SHARDS),
        (
            "https://huggingface.co/own/model/resolve/main/a%20b%5B1%5D.q2_k.gguf?download=true",
            ["a b[1].q2_k.gguf"],
        ),
    ],
)
def test_only_the_chosen_gguf_is_fetched_and_only_once(quants, model_file, given, files):
    source = open_model(given, progress=False)
    assert quants.fetched == set(files)
    assert source.tensors.keys() == open_model(model_file).tensors.keys()
    quants.asked.clear()
    assert open_model(given).files == source.files
    assert not quants.asked


@pytest.mark.parametrize("local", [False, True])
def test_gguf_files_are_listed_until_one_is_chosen(quants, local):
    place = str(quants.folder) if local else MODEL
    for choice in ("", ":Q4_K", ":F16"):
        with pytest.raises(ModelError, match=r"UD-Q4_K_XL +m-UD-Q4_K_XL.gguf +\d+.\d kB") as caught:
            open_model(place + choice)
        assert "in 2 files" in str(caught.value) and "mmproj" not in str(caught.value)
    assert not quants.fetched
    assert open_model(str(caught.value).split()[-1]).files[0].name == "m-Q4_K_M.gguf"


def test_missing_shards_are_fetched_or_named(quants):
    huggingface_hub.hf_hub_download(MODEL, SHARDS[0])
    quants.down = True
    assert_refused("own/model:Q8_0", f"The cache lacks {SHARDS[1]}")
    quants.down = False
    open_model("own/model:Q8_0").files[1].unlink()
    (quants.folder / SHARDS[1]).unlink()
    assert_refused("own/model:Q8_0", f"lacks the shard {SHARDS[1]}")


def test_files_that_another_program_fetched_work_offline(quants):
    huggingface_hub.hf_hub_download(MODEL, "m-BF16.gguf")
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    assert open_model("own/model:bf16").files == open_model("own/model/m-BF16.gguf").files
    assert_refused(MODEL, "Choose one, as in own/model:BF16")


def test_a_file_stays_cached_when_another_is_fetched_from_a_later_commit(quants):
    first = open_model("own/model:Q4_K_M").files
    quants.refs["main"], quants.commits["b" * 40] = "b" * 40, quants.folder
    open_model("own/model:BF16")
    quants.down = True
    assert open_model("own/model:Q4_K_M").files == first
    assert_refused("own/model:Q4_K_S", "The cache lacks m-Q4_K_S.gguf")


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", "fix/rope", "b" * 40])
def test_revisions(hub, model_file, tmp_path, revision):
    other = hub.commits["b" * 40] = shutil.copytree(hub.folder, tmp_path / "other")
    hub.refs[revision] = "b" * 40
    (other / "chat_template.jinja").write_text("other")
    (other / "sub").mkdir()
    shutil.copy(model_file, other / "sub/m-F32.gguf")
    for hub.down in (False, True):
        source = open_model(f"{MODEL}@{revision}")
        assert (source.load_tokenizer().chat_template, source.address.revision) == ("other", revision)
        assert open_model(MODEL).load_tokenizer().chat_template == TEMPLATE
        for form in ("@{}/sub/m-F32.gguf", "@{}:F32", ":F32@{}", "/sub/m-F32.gguf@{}"):
            assert open_model(MODEL + form.format(revision)).files == (source.folder / "sub/m-F32.gguf",)


def test_what_the_hub_lacks_is_named(hub):
    assert_refused("own/model@v9", "a model on Hugging Face with the revision v9")
    assert_refused("own/model:Q4_0", "has no GGUF files")
    assert_refused("models/llama/m.gguf", "models/llama/m.gguf: no such file")


def test_a_local_path_comes_first(quants, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / MODEL).mkdir(parents=True)
    path = shutil.copy(model_file, tmp_path / MODEL / "m-Q4_K_M.gguf")
    assert open_model("own/model/m-Q4_K_M.gguf").files == open_model("own/model:Q4_K_M").files == (path,)
    assert_refused(
        "own/model/m-BF16.gguf", "no such file or folder (for the one on Hugging Face, give hf.co/"
    )
    assert not quants.asked


def test_names_from_the_hub_stay_in_the_cache(quants, tmp_path):
    quants.extra = dict.fromkeys(["../../../../m-Q5_0.gguf", f"{tmp_path}/m-Q5_0.gguf"], b"GGUF")
    assert_refused("own/model:Q5_0", "has no model with the tag Q5_0")
    for name in ("own/model/../m.gguf", "own/model@../../x:Q4_K_M", "own/model@%2E%2E%2Fx"):
        assert_refused(name, "no such file or folder")
    assert not quants.fetched


def test_what_is_written_names_the_repository_and_spares_the_cache(hub, model_file, tmp_path):
    hub.refs["refs/pr/1"] = COMMIT
    shutil.copy(model_file, hub.folder / "m-F32.gguf")
    written = write_gguf("hf.co/own/model@refs/pr/1", tmp_path / "m.gguf", progress=False)
    assert read_gguf(written.path).values["general.name"] == "model"
    (tmp_path / "link.gguf").symlink_to(open_model("own/model:F32").files[0])
    with pytest.raises(ArgumentError, match="is part of the model"):
        write_gguf("own/model:F32", tmp_path / "link.gguf")
    with pytest.raises(ArgumentError, match="belongs to Hugging Face's cache"):
        finetune("own/model:F32", [{"text": "a"}], tmp_path / "link.gguf", progress=False)
