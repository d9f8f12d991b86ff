"""A LoRA step in PEFT: in f32 on the CPU for the small model, and in bf16 on CUDA for the large ones."""

from pathlib import Path

import gguf
import peft
import torch
import transformers
from torch.nn import functional

from .. import cases
from ..data import Array, Blocks
from ..device import PhysicalDevice
from ..random_model import RandomModel
from ..session import peak_resident_bytes
from .pytorch import same_device

LIBRARIES = f"PEFT {peft.__version__}, transformers {transformers.__version__}, PyTorch {torch.__version__}"
DEQUANTISED_ROWS = 8192


class Peft:
    def __init__(self, _: PhysicalDevice) -> None:
        self.version = f"{LIBRARIES} in f32 on {torch.get_num_threads()} CPU threads"

    def load(self, folder: Path, tokens: Array) -> None:
        self._adapt(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)

    def step(self) -> float:
        loss = functional.cross_entropy(self._logits().float(), self._tokens[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        # This also waits for the device.
        return loss.item()

    def _adapt(self, base: transformers.PreTrainedModel, tokens: Array, fused: bool | None = None) -> None:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=cases.LORA_RANK, lora_alpha=cases.LORA_ALPHA, target_modules="all-linear")
        self._model = peft.get_peft_model(base, config).train()
        self._tokens = torch.from_numpy(tokens).long().to(base.device)
        self._trained = [each for each in self._model.parameters() if each.requires_grad]
        self._optimiser = torch.optim.AdamW(self._trained, cases.LEARNING_RATE, fused=fused)

    def _logits(self) -> torch.Tensor:
        return self._model(self._tokens[None, :-1], use_cache=False).logits[0]


class PeftBf16(Peft):
    """A bf16 base, f32 adapters under autocast, and fused AdamW."""

    def __init__(self, device: PhysicalDevice) -> None:
        self._device, where = same_device(device)
        self.version = f"{LIBRARIES} in bf16 on {where}"

    def load(self, model: RandomModel, tokens: Array) -> None:
        self._adapt(in_transformers(model, self._device, torch.bfloat16), tokens, fused=True)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() if self._device.type == "cuda" else peak_resident_bytes()

    def _logits(self) -> torch.Tensor:
        with torch.autocast(self._device.type, torch.bfloat16):
            return super()._logits()


def in_transformers(
    model: RandomModel, device: torch.device, dtype: torch.dtype
) -> transformers.PreTrainedModel:
    """With the weights of the model's GGUF file, made on the device so that no second file is written."""
    config = transformers.AutoConfig.for_model(
        model.architecture,
        vocab_size=model.vocabulary,
        hidden_size=model.width,
        intermediate_size=model.hidden,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.head_size,
        max_position_embeddings=model.context,
        rms_norm_eps=model.eps,
        rope_parameters={"rope_type": "default", "rope_theta": model.rope_base},
        tie_word_embeddings=model.tied,
    )
    with device:
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model.architecture.upper()], model.layers)
    filled: dict[str, torch.Tensor] = {}
    for theirs, parameter in base.named_parameters():
        name, weight = names[theirs.removesuffix(".weight")], parameter.detach()
        part = name.rpartition(".")[2]
        if weight.ndim == 1:
            weight.copy_(torch.from_numpy(model.norm(name)))
        elif part in filled:
            weight.copy_(filled[part])
        else:
            filled[part] = weight
            _fill(weight, model, part)
    return base


def _fill(weight: torch.Tensor, model: RandomModel, part: str) -> None:
    blocks = model.matrix(part)
    if model.interleaved and part in ("attn_q", "attn_k"):
        # transformers rotates the two halves of a head, so each head's even rows go first.
        pairs = blocks.data.reshape(-1, model.head_size // 2, 2, blocks.data.shape[1])
        blocks = Blocks(pairs.swapaxes(1, 2).reshape(blocks.data.shape), blocks.dtype)
    for start in range(0, len(weight), DEQUANTISED_ROWS):
        rows = slice(start, start + DEQUANTISED_ROWS)
        weight[rows].copy_(torch.from_numpy(blocks[rows]))
