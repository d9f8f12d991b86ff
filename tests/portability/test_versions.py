"""The lowest and the newest versions of the dependencies that pyproject.toml allows."""

import csv
import json
from pathlib import Path

import pytest
from tiny_run import RECORDS

pytestmark = pytest.mark.heavy

MODELS = Path(__file__).parents[1] / "models"


def test_files_and_tokenizers(python_with_other_versions):
    """These need no device. Of their heavy tests, those against llama.cpp's tokenizer are short."""
    files = [MODELS / name for name in ("sources", "test_chat.py", "test_export.py", "test_tokenizer.py")]
    files.append(MODELS.parent / "train" / "test_tables.py")
    chosen = "not (heavy or first_release or every_family) or test_ids_equal_llama_cpps"
    python_with_other_versions.run("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files)


def test_the_commands(python_with_other_versions, python, plain_model, tmp_path):
    other = python_with_other_versions
    other.shadegrad("devices")
    assert other.check_ops("-o", "add", "-p", "f16")
    other.shadegrad("fuzz", "-o", "add", "--cases", 2)
    other.shadegrad("quantize", plain_model, "--type", "bf16", "--output", "model.gguf")
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    sizes = ["--device", "vulkan", "-c", 64]
    training = ["-f", "chats.jsonl", "-b", 4, "--lora-rank", 4, "--lora-modules", "attn_q,attn_v"]
    other.shadegrad("finetune", "model.gguf", *sizes, *training, "--output-adapter", "a.gguf")
    assert len(list(csv.reader((tmp_path / "a-loss.csv").read_text().splitlines()))) > 2
    assert (tmp_path / "a-loss.png").read_bytes().startswith(b"\x89PNG")
    prompt = ["--chunks", 16, "-p", "the café", "-n", 8, "--temp", 0, "--lora", "a-peft"]
    theirs, ours = (each.shadegrad("generate", "model.gguf", *sizes, *prompt) for each in (other, python))
    assert theirs.stdout.strip()
    assert theirs.stdout == ours.stdout
