"""Distillation: an adapter learns to predict as a teacher does, which has the same tokenizer.

    python examples/distill.py STUDENT TEACHER TEXT ADAPTER.gguf

The teacher may be a larger model, or the same one unquantised, to win back what rounding lost.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import shadegrad as sg
from shadegrad.models import Model, load


def distill(
    student: Model, teacher: Model, text: str, steps: int = 100, length: int = 128
) -> Iterator[float]:
    """Trains on random stretches of the text, and yields each step's KL divergence."""
    tokens, rng = np.array(student.tokenizer.encode(text)), np.random.default_rng(0)
    optimiser = sg.optim.AdamW(student.parameters(), 1e-3, max_grad_norm=1.0)
    for _ in range(steps):
        start = rng.integers(max(len(tokens) - length, 0) + 1)
        ids = tokens[start : start + length]
        with sg.no_grad():
            wanted = sg.log_softmax(teacher.head(teacher.hidden(ids)))
        got = sg.log_softmax(student.head(student.hidden(ids)))
        loss = sg.sum(sg.exp(wanted) * (wanted - got)) / len(ids)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()


def main(student_path: str, teacher_path: str, text_path: str, adapter_path: str) -> None:
    student, text = load(student_path).with_new_adapter(), Path(text_path).read_text("utf-8-sig")
    for step, divergence in enumerate(distill(student, load(teacher_path), text), 1):
        print(f"step {step}: divergence {divergence:.4f}")
    student.save_adapter(adapter_path)


if __name__ == "__main__":
    if len(sys.argv) == 5:
        main(*sys.argv[1:])
    else:
        print(__doc__)
