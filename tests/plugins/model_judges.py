"""llama.cpp and transformers, as judges of whole models."""

import importlib
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from shadegrad.models import load
from shadegrad.train.rows import packing

ONE_CORE = ["-ngl", 0, "-dev", "none", "-t", 1]
EXACT = [*ONE_CORE, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
PROSE = Path(__file__).with_name("prose.txt")


def transformers_model(folder):
    return importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager"
    )


def their_logits(model, tokens):
    torch = importlib.import_module("torch")
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens])).logits[0].numpy()


def separate_loss(model, rows):
    """Each example goes through the model alone, which shows that packed ones do not see each other."""
    torch, total = importlib.import_module("torch"), 0
    for tokens, targets, _, examples in torch.from_numpy(rows).long():
        for number in examples[targets != packing.IGNORED].unique():
            logits = model(tokens[examples == number][None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, targets[examples == number], reduction="sum")
    return total / packing.counted(rows)


@pytest.fixture(scope="session")
def llama_cpp():
    """Runs one of llama.cpp's programs, which must succeed, and gives its standard output.

    Most of them print through a logger whose thread is not awaited at exit, so their last lines on either
    stream may be lost. Have them write a file instead. `llama-tokenize` prints directly.
    """

    def run(program, *arguments):
        command = [Path(os.environ["SHADEGRAD_TEST_LLAMA_BIN"], program), *map(str, arguments)]
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=280
        )
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    return run


@pytest.fixture
def llama_results(llama_cpp, tmp_path):
    """llama.cpp's tokens and logits for a text."""

    def run(path, text, *options):
        results = tmp_path / "results.gguf"
        llama_cpp("llama-results", "-m", path, "-p", text, "-o", results, "-c", 256, *EXACT, *options)
        found = {each.name: np.array(each.data) for each in gguf.GGUFReader(results).tensors}
        # It labels the axes the wrong way round.
        return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)

    return run


def saved_predictions(path):
    """From `--save-all-logits`: each stretch's tokens, and the log-probabilities of those past its middle."""
    length, vocabulary, stretches = np.fromfile(path, np.int32, 3, offset=len("_logits_")).tolist()
    tokens = np.fromfile(path, np.int32, stretches * length, offset=20).reshape(stretches, length)
    row = [("step", np.float32), ("lowest", np.float32), ("codes", np.uint16, vocabulary + vocabulary % 2)]
    rows, targets = np.fromfile(path, row, offset=20 + tokens.nbytes), tokens[:, length // 2 + 1 :].ravel()
    assert len(rows) == len(targets)
    codes = rows["codes"][np.arange(len(rows)), targets]
    assert codes.all(), "a token is less likely than the file can express"
    return tokens, rows["lowest"] + rows["step"] * codes.astype(np.float64)


@pytest.fixture
def perplexities(llama_cpp, tmp_path):
    """Ours and llama.cpp's for a GGUF file, on the second halves of stretches of prose.txt."""

    def measure(path, lora=None, length=64, stretches=8):
        saved, adapter = tmp_path / "logits.bin", ["--lora", lora] if lora else []
        sizes = ["-c", length, "-b", length, "-ub", length, "--chunks", stretches]
        options = [*sizes, *EXACT, *adapter, "--save-all-logits", saved]
        llama_cpp("llama-perplexity", "-m", path, "-f", PROSE, *options)
        tokens, theirs = saved_predictions(saved)
        model, ours = load(path, context=length, chunks=[length], lora=lora, progress=False), []
        assert model.tokenizer.encode(PROSE.read_text())[: length * stretches] == tokens.ravel().tolist()
        for stretch in tokens:
            logits = model.logits(stretch)[length // 2 : -1].astype(np.float64)
            chosen = logits[np.arange(len(logits)), stretch[length // 2 + 1 :]]
            ours.append(chosen - np.logaddexp.reduce(logits, -1))
        return np.exp(-np.mean(ours)), np.exp(-np.mean(theirs))

    return measure
