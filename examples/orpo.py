"""ORPO (Hong, Lee and Thorne, 2024): learns the chosen answers and prefers them, with no reference model.

    python examples/orpo.py MODEL PAIRS ADAPTER.gguf

Only the loss is written here. Packing, checkpoints, held-out pairs and ranks are those of any run.
"""

import sys

import shadegrad as sg
from shadegrad.train import Batch, Objective, finetune

WEIGHT = 0.1
"""Of the preference, beside the likelihood of the chosen answer."""


def log_odds(log_prob: sg.Tensor) -> sg.Tensor:
    # An answer that is certain would have infinite odds.
    odds: sg.Tensor = log_prob - sg.log(1 - sg.exp(sg.minimum(log_prob, -1e-6)))
    return odds


def orpo(batch: Batch) -> tuple[sg.Tensor, sg.Tensor]:
    sums, lengths = batch.answers(batch.log_probs()), batch.answers(batch.learned)
    chosen, rejected = (total / length for total, length in zip(sums, lengths, strict=True))
    loss = WEIGHT * sg.softplus(log_odds(rejected) - log_odds(chosen)) - chosen
    return loss, chosen > rejected


ORPO = Objective(orpo, pairs=True, figures=["accuracy"])

if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(finetune(sys.argv[1], sys.argv[2], sys.argv[3], loss=ORPO).losses)
    else:
        print(__doc__)
