"""Fetching, from a hub on loopback that answers as a mirror does: a 404 says nothing of its cause."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pytest
from model_fixtures import TEMPLATE, assert_refused, assert_same_model
from safetensors.numpy import load_file, save_file

from shadegrad.models.sources.opening import open_model

COMMIT, MODEL = "a" * 40, "own/model"
INDEX = "model.safetensors.index.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        self.server.asked.append(path)
        data = None
        if self.server.down:
            return self.send_error(403)
        if path.startswith(f"/api/models/{MODEL}/tree/"):
            tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": "0" * 40} for x in files]
            data = json.dumps(tree).encode()
        elif path.startswith(f"/api/models/{MODEL}"):
            data = json.dumps(
                {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}
            ).encode()
        elif path.startswith(f"/{MODEL}/resolve/"):
            data = files.get(name := path.split("/", 5)[5])
            self.server.fetched.add(name)
        if data is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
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


def test_what_cannot_run_is_refused_before_its_weights_come(hub, changed_model):
    assert_refused("own/typo", "own/typo is not a file or folder here, nor a model on Hugging Face")
    assert_refused("own/a--b", "nor a valid Hugging Face id")
    hub.folder = changed_model(model_type="mamba")
    assert_refused(MODEL, "model_type is 'mamba'")
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    assert_refused(MODEL, "pickle")
    assert hub.fetched == {"config.json"}
