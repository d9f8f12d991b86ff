"""One decoder for every architecture. The description, and which tensors there are, decide each layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import shadegrad as sg
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.decoder_description import Description

Attend = Callable[..., sg.Tensor]
"""`attend(layer, q, k, v, **options)` on [batch, heads, tokens, head size]. It knows what a token sees."""


def _split(tensor: sg.Tensor, length: int | None, axis: int) -> list[sg.Tensor]:
    """Views of at most `length` along the axis."""
    if length is None or tensor.shape[axis] <= length:
        return [tensor]
    before = [slice(None)] * (axis % tensor.ndim)
    return [tensor[(*before, slice(at, at + length))] for at in range(0, tensor.shape[axis], length)]


def _join(parts: Sequence[sg.Tensor], axis: int) -> sg.Tensor:
    return sg.concatenate(parts, axis) if len(parts) > 1 else parts[0]


class Decoder:
    def __init__(self, description: Description, weights: Mapping[str, sg.Tensor]) -> None:
        self.description, self.weights = description, weights
        self.adapter: Lora | None = None
        self.table = weights["token_embd.weight"]
        self.head = weights.get("output.weight", self.table)
        self.device = self.table.device
        self._frequencies = {
            rope: sg.tensor(np.array(rope.frequencies), device=self.device)
            for rope in {layer.rope for layer in description.layers}
        }

    def hidden(
        self,
        tokens: sg.Tensor,
        positions: sg.Tensor,
        attend: Attend,
        recompute: bool = False,
        *,
        stretch: int | None = None,
        recompute_stretches: bool = False,
    ) -> sg.Tensor:
        """What the head reads, [batch, tokens, width]. With `recompute`, only each layer's input is kept.

        All but attention takes `stretch` tokens of each row at a time. With `recompute_stretches`, the
        backward pass holds the feed-forward's intermediates for only one stretch at a time.
        """
        stretches = [self._embed(each) for each in _split(tokens, stretch, 1)]
        for index in range(len(self.description.layers)):
            layer = partial(self._layer, index, positions, attend, stretch, recompute_stretches)
            stretches = sg.recompute(layer, *stretches) if recompute else layer(*stretches)
        return _join([self._norm("output_norm", x) for x in stretches], 1)

    def logits(self, hidden: sg.Tensor) -> sg.Tensor:
        logits, cap = sg.linear(hidden, self.head), self.description.logit_softcap
        capped: sg.Tensor = sg.tanh(logits / cap) * cap if cap else logits
        return capped

    def _embed(self, tokens: sg.Tensor) -> sg.Tensor:
        x, scale = sg.embedding(tokens, self.table), self.description.embedding_scale
        return x if scale == 1 else x * scale

    def _layer(
        self,
        index: int,
        positions: sg.Tensor,
        attend: Attend,
        stretch: int | None,
        recompute_stretches: bool,
        *stretches: sg.Tensor,
    ) -> list[sg.Tensor]:
        mixed = self._attention(index, stretches, _split(positions, stretch, -1), attend)
        rest = partial(self._after_attention, f"blk.{index}.")
        pairs = zip(stretches, _split(mixed, stretch, 2), strict=True)
        return [sg.recompute(rest, *pair) if recompute_stretches else rest(*pair) for pair in pairs]

    def _attention(
        self, index: int, stretches: Sequence[sg.Tensor], positions: Sequence[sg.Tensor], attend: Attend
    ) -> sg.Tensor:
        heads = [self._heads(index, *pair) for pair in zip(stretches, positions, strict=True)]
        return attend(
            index,
            *(_join(parts, 2) for parts in zip(*heads, strict=True)),
            scale=self.description.attention_scale,
            sinks=self.weights.get(f"blk.{index}.attn_sinks.weight"),
        )

    def _heads(self, index: int, x: sg.Tensor, positions: sg.Tensor) -> list[sg.Tensor]:
        """q, k and v, as `Attend` takes them."""
        described, block, rows = self.description, f"blk.{index}.", x.shape[:2]
        x = self._norm(block + "attn_norm", x)
        q, k, v = (
            self._project(f"{block}attn_{name}", x).reshape(*rows, -1, described.head_size) for name in "qkv"
        )
        rope = described.layers[index].rope
        rotation: dict[str, Any] = {"interleaved": described.interleaved, "gain": rope.gain}
        q, k = self._norm(block + "attn_q_norm", q), self._norm(block + "attn_k_norm", k)
        q, k = (sg.rope(each, positions, self._frequencies[rope], **rotation) for each in (q, k))
        return [each.transpose(1, 2) for each in (q, k, v)]

    def _after_attention(self, block: str, x: sg.Tensor, mixed: sg.Tensor) -> sg.Tensor:
        """The rest of a layer, in which no token reads another."""
        mixed = self._project(block + "attn_output", mixed.transpose(1, 2).reshape(*x.shape[:2], -1))
        x = x + self._norm(block + "post_attention_norm", mixed)
        feed_forward = self._experts if self.description.experts_used else self._dense
        return x + self._norm(block + "post_ffw_norm", feed_forward(block, self._norm(block + "ffn_norm", x)))

    def _dense(self, block: str, x: sg.Tensor) -> sg.Tensor:
        gated = self._gate(self._project(block + "ffn_gate", x), self._project(block + "ffn_up", x))
        return self._project(block + "ffn_down", gated)

    def _experts(self, block: str, x: sg.Tensor) -> sg.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        shares, ids = sg.route_experts(
            self._project(block + "ffn_gate_inp", rows), self.description.experts_used
        )

        def project(name: str, values: sg.Tensor) -> sg.Tensor:
            name = f"{block}ffn_{name}_exps"
            result, bias = (
                sg.linear_id(values, self.weights[name + ".weight"], ids),
                self.weights.get(name + ".bias"),
            )
            result = self.adapter.apply(name, values, result, ids) if self.adapter else result
            return result if bias is None else sg.add_id(result, bias, ids)

        outputs = project("down", self._gate(project("gate", rows[:, None]), project("up", rows[:, None])))
        return sg.sum(outputs * shares[..., None], 1).reshape(x.shape)

    def _gate(self, gate: sg.Tensor, up: sg.Tensor) -> sg.Tensor:
        if self.description.activation == "swiglu_oai":
            return sg.swiglu_oai(gate, up, limit=self.description.activation_limit)
        return sg.geglu(gate, up) if self.description.activation == "geglu" else sg.swiglu(gate, up)

    def _project(self, name: str, x: sg.Tensor) -> sg.Tensor:
        base = sg.linear(x, self.weights[name + ".weight"], self.weights.get(name + ".bias"))
        return self.adapter.apply(name, x, base) if self.adapter else base

    def _norm(self, name: str, x: sg.Tensor) -> sg.Tensor:
        """Leaves `x` as it is where the model has no such norm."""
        weight = self.weights.get(name + ".weight")
        return x if weight is None else sg.rms_norm(x, weight, eps=self.description.norm_eps)
