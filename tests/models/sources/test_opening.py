import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from model_fixtures import assert_refused

from shadegrad.core.errors import ModelError
from shadegrad.models.sources.opening import open_model


def test_a_model_opens_without_a_tokenizer(changed_model):
    folder = changed_model()
    (folder / "tokenizer.json").unlink()
    source = open_model(folder)
    with pytest.raises(ModelError, match="tokenizer"):
        source.load_tokenizer()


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
    assert_refused(tmp_path / given, cause)


@pytest.mark.parametrize("name", ["models/smol.gguf", "./models/smol", "smol", "a/b/c", "~/absent-model"])
def test_a_mistyped_path_is_not_sent_to_the_hub(monkeypatch, name):
    monkeypatch.setattr("shadegrad.models.sources.opening.fetch_model", pytest.fail)
    assert_refused(name, f"{name}: no such file or folder")


def test_a_file_that_changes_after_opening_is_not_read(changed_model):
    source = open_model(changed_model())
    (source.folder / "model.safetensors").write_bytes(b"gone")
    with pytest.raises(ModelError, match="has changed"):
        source.tensors["output.weight"].read()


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
