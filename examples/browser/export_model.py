"""Exports a language model for the page beside this script.

python examples/browser/export_model.py
python -m http.server --bind 127.0.0.1 --directory examples/browser
"""

import argparse
import json
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

from shadegrad import models

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face id or a folder"
)
parser.add_argument("--quantize", default="q8_0", help="the type of the weights, such as q4_0")
parser.add_argument("--context", type=int, default=1024, help="the tokens of a prompt and its continuation")
parser.add_argument("--output", type=Path, default=Path(__file__).with_name("model"))
arguments = parser.parse_args()
source, output = Path(arguments.model).expanduser(), arguments.output.expanduser()

model = models.load(arguments.model, quantize=arguments.quantize, context=arguments.context)
vocabulary = (
    source / "tokenizer.json" if source.exists() else hf_hub_download(arguments.model, "tokenizer.json")
)
model.capture_step().export(output)
shutil.copyfile(vocabulary, output / "tokenizer.json")
settings = {
    "name": f"{source.name} in {arguments.quantize}",
    "context": model.context,
    "start_tokens": model.tokenizer.encode(""),
    "stop_tokens": sorted(model.tokenizer.stop_tokens),
}
(output / "settings.json").write_text(json.dumps(settings))
print(f"Exported {settings['name']} to {output}")
