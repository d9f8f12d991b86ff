"""The example page in headless Chromium, with a tiny model, and its tokenizer with SmolLM2's vocabulary."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from chromium import run_page

from shadegrad import models
from shadegrad.models.sources.opening import open_model

pytestmark = pytest.mark.heavy

EXAMPLE = Path(__file__).parents[2] / "examples" / "browser"
MARKUP = "<b>é</b><img src=x>"
REQUESTS = [
    {"prompt": "the rain in", "most": 12},
    {"prompt": MARKUP, "most": 6},
    {"prompt": "the rain in", "most": 200, "stop": True},
    {"prompt": "1" * 65, "most": 1},
    {"prompt": "1" * 63, "most": 9},
]
PARTS = [
    *"aZé中😀👩\u200d👧\u0301'\u2019.,!?<|_-\n\r\t ",
    *"\u00a0\u0085\u2028\u3000\ufeff\u200b\x00\x04\x1c\x7f07٣½Ⅳ²ß",
    *[
        "  ",
        "'s",
        "'LL",
        "'re",
        " the",
        "ing",
        "<|im_end|>",
        "<|im_start",
        "undefined",
        "__proto__",
        "Привет",
    ],
]
TEXTS = [
    "",
    "Hello, world! It's 2024;\r\n\tnaïve café 東京 مرحبا नमस्ते 🇩🇪   ",
    "a" * 3000 + " " * 300,
    *("".join(random.Random(seed).choices(PARTS, k=24)) for seed in range(300)),
]


@pytest.fixture(scope="module")
def visited(tmp_path_factory, plain_model, smollm2):
    root = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("page") / "site", ignore=lambda *_: ["model"])
    subprocess.run([sys.executable, root / "export_model.py", plain_model, "--context", "64"], check=True)
    shutil.copyfile(smollm2 / "tokenizer.json", root / "vocabulary.json")
    return run_page(root, "example.html", {"texts": TEXTS, "requests": REQUESTS})


def test_the_page_writes_what_generate_does(visited, plain_model):
    model = models.load(plain_model, quantize="q8_0", context=64, chunks=[], progress=False)
    for request, answer in zip(REQUESTS[:2], visited["answers"], strict=False):
        expected = model.generate(
            request["prompt"], request["most"], temperature=0, raw=True, precision="exact"
        )
        assert answer["text"] == expected.text()
        assert f"after {len(expected.tokens)} tokens" in answer["status"]


def test_text_stays_text(visited):
    assert visited["answers"][1]["given"] == MARKUP
    assert visited["answers"][1]["elements"] == 2


def test_the_page_says_why_it_ends(visited):
    stopped, too_long, full = (answer["status"] for answer in visited["answers"][2:])
    assert stopped.startswith("Stopped after")
    assert "has 65 tokens" in too_long
    assert full.startswith("The context is full after 2 tokens")
    assert "does not offer WebGPU" in visited["withoutWebGpu"]


def test_the_tokenizer_agrees_with_ours(visited, smollm2):
    ours = open_model(smollm2).load_tokenizer()
    for text, ids, decoded in zip(TEXTS, visited["ids"], visited["texts"], strict=True):
        assert ids == ours.encode(text), repr(text)
        assert decoded == ours.decode(ids)
