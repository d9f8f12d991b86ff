"""PEFT on PyTorch's native CPU kernels, in f32."""

from pathlib import Path

import peft
import torch
import transformers
from torch.nn import functional

from .. import cases
from ..data import Array
from ..device import PhysicalDevice


class Peft:
    def __init__(self, _: PhysicalDevice) -> None:
        self.version = (
            f"PEFT {peft.__version__}, transformers {transformers.__version__}, "
            f"PyTorch {torch.__version__} in f32 on {torch.get_num_threads()} CPU threads"
        )

    def load(self, folder: Path, tokens: Array) -> None:
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        config = peft.LoraConfig(r=cases.LORA_RANK, lora_alpha=cases.LORA_ALPHA, target_modules="all-linear")
        self._model, self._tokens = peft.get_peft_model(base, config).train(), torch.from_numpy(tokens).long()
        self._trained = [each for each in self._model.parameters() if each.requires_grad]
        self._optimiser = torch.optim.AdamW(self._trained, cases.LEARNING_RATE)

    def step(self) -> float:
        logits = self._model(self._tokens[None, :-1], use_cache=False).logits[0]
        loss = functional.cross_entropy(logits, self._tokens[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return loss.item()
