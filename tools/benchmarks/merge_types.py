"""How much of an adapter each type of `shadegrad merge` keeps. It prints the table of docs/shipping.md.

    tools/dev python -m tools.benchmarks.merge_types FOLDER

PEFT trains the adapter, and PyTorch scores each file's weights in f32, so no kernel's rounding counts.
The folder keeps the base and the adapter for a later run.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

from shadegrad import models
from shadegrad.models.sources.opening import open_model
from shadegrad.runtime import host

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = Path(__file__).parents[2] / "docs"
STEPS, LENGTH, HELD_OUT_ROWS = 40, 256, 3
STRENGTHS = (1.0, 0.1)
TYPES = (None, "f32", "f16", "bf16", "q8_0", "q4_0")


def load_weights(model: Any, path: Path) -> None:
    source, parameters = open_model(path), dict(model.named_parameters())
    for name, stored in source.tensors.items():
        values = host.dequantize(stored.read(), stored.dtype) if stored.dtype.quantized else stored.read()
        layout = source.hparams.layout(name, stored.shape)
        parameters[layout.name].detach().numpy()[layout.rows] = values.reshape(stored.shape)


def manual_rows() -> torch.Tensor:
    text = "\n".join(page.read_text() for page in sorted(PAGES.glob("*.md")))
    tokens = np.array(open_model(MODEL).load_tokenizer().encode(text))
    rows = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)
    return torch.from_numpy(np.random.default_rng(0).permutation(rows))


def train(model: Any, rows: torch.Tensor, folder: Path) -> None:
    """With the defaults of `shadegrad finetune`."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    adapted: Any = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW([each for each in adapted.parameters() if each.requires_grad], 2e-4)
    for row in rows.split(1):
        adapted(row, labels=row).loss.backward()
        torch.nn.utils.clip_grad_norm_(adapted.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    adapted.save_pretrained(folder)
    adapted.unload()


def score(model: Any, rows: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The loss, and the logits less their mean, which the softmax ignores."""
    with torch.no_grad():
        result = model(rows, labels=rows)
    return result.loss.item(), result.logits - result.logits.mean(-1, keepdim=True)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    base, adapter, scaled, merged = (folder / x for x in ("base.gguf", "adapter", "scaled", "merged.gguf"))
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    load_weights(model, base if base.exists() else models.write_gguf(MODEL, base, "q4_0").path)
    if not adapter.exists():
        rows = manual_rows()
        torch.save(rows[:HELD_OUT_ROWS].clone(), folder / "held-out.pt")
        train(model, rows[HELD_OUT_ROWS:][:STEPS], adapter)
    held_out = torch.load(folder / "held-out.pt")
    base_loss, base_logits = score(model, held_out)
    print(f"base: loss {base_loss:.4f}, {base.stat().st_size / 1e6:.0f} MB")
    for strength in STRENGTHS:
        load_weights(model, base)
        config = peft.LoraConfig.from_pretrained(str(adapter))
        config.lora_alpha *= strength
        adapted: Any = peft.PeftModel.from_pretrained(model, adapter, config=config)
        adapted.save_pretrained(scaled)
        wanted_loss, wanted = score(adapted, held_out)
        adapted.unload()
        print(f"\nstrength {strength}: loss {wanted_loss:.4f}\n| Type | MB | Gain kept | Error of logits |")
        for dtype in TYPES:
            size = models.merge(base, scaled, merged, dtype).nbytes
            load_weights(model, merged)
            merged.unlink()
            loss, logits = score(model, held_out)
            kept = (base_loss - loss) / (base_loss - wanted_loss)
            error = (logits - wanted).norm() / (wanted - base_logits).norm()
            print(f"| {dtype or 'default'} | {size / 1e6:.0f} | {kept:.1%} | {error:.2%} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
