"""Causal grouped-query attention, and its KV cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import shadegrad as sg
from shadegrad.core.view import Shape
from shadegrad.models.layers.block import Mixer, Prepared
from shadegrad.models.layers.parameters import Constant, Parameters
from shadegrad.models.layers.rope import Rope
from shadegrad.models.layers.step import Capacity, State, StateSpec, Step


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    """With `reuses` it has only queries, and reads the keys and values of that block."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int | None = None
    """The keys that a query sees, its own included. None if it sees all earlier ones."""
    qk_norm: bool = False
    v_norm: bool = False
    """This norm has no weight."""
    k_as_v: bool = False
    """The values are the keys before their norm and rotation."""
    fused: bool = False
    """One projection, `attn_qkv`, gives the queries, keys and values in that order."""
    output_gate: bool = False
    """In `attn_q`, each head's query is followed by a gate, whose sigmoid multiplies the head's result."""
    sinks: bool = False
    query_growth: tuple[float, int] | None = None
    """With (beta, period), a query is multiplied by 1 + beta * log(1 + position // period)."""

    def shapes(self, width: int) -> dict[str, Shape]:
        rows = {"attn_qkv": sum(self._rows().values())} if self.fused else self._rows()
        shapes: dict[str, Shape] = {part: (count, width) for part, count in rows.items()}
        shapes["attn_output"] = (width, self.heads * self.head_size)
        if self.qk_norm:
            shapes |= {f"{part}_norm": (self.head_size,) for part in self._rows() if part != "attn_v"}
        if self.sinks:
            shapes["attn_sinks"] = (self.heads,)
        return {part + ".weight": shape for part, shape in shapes.items()}

    def _rows(self) -> dict[str, int]:
        kv_parts = () if self.reuses is not None else ("attn_k",) if self.k_as_v else ("attn_k", "attn_v")
        queries = self.heads * self.head_size * (2 if self.output_gate else 1)
        return {"attn_q": queries} | dict.fromkeys(kv_parts, self.kv_heads * self.head_size)

    def state(self, capacity: Capacity) -> dict[str, StateSpec]:
        """A window that is shorter than the context keeps a ring, with token p in row p % rows."""
        if self.reuses is not None:
            return {}
        context, chunk, dtype = capacity
        window = min(self.window or context, context)
        # A chunk's last token is written before its first is read, and a padded chunk may pass the context.
        shape = (self.kv_heads, window + chunk - 1, self.head_size)
        if window == context:
            return dict.fromkeys(("keys", "values"), StateSpec(shape, dtype, "cache"))
        # Rings are cleared since a hidden row beside visible ones is multiplied by 0, which a NaN survives.
        rings = dict.fromkeys(("keys", "values"), StateSpec(shape, dtype, "ring"))
        return rings | {self._ring: StateSpec((1, shape[1], 1), "f32", "ring", initial=-window, shared=True)}

    @property
    def _ring(self) -> str:
        """The state that says which position each row of this window's rings holds."""
        return f"positions in a window of {self.window}"

    def constants(self) -> Iterable[Constant]:
        return self.rope.constants() if self.rope else ()

    def prepare(self, parameters: Parameters, step: Step, x: sg.Tensor) -> Prepared:
        q, *kv = self._project(parameters, x)
        gates = []
        if self.output_gate:
            q, gates = q[..., : self.head_size], [q[..., self.head_size :]]
        rotating, values = [q, *kv[:1]], kv[-1:]
        if self.qk_norm:
            norms = zip(("attn_q_norm", "attn_k_norm"), rotating, strict=False)
            rotating = [parameters.norm(*each) for each in norms]
        if self.v_norm:
            values = [parameters.norm(None, each) for each in values]
        if self.query_growth and step.context > self.query_growth[1]:
            # Before the rotation, which it commutes with, so that RoPE still fuses with the cache's writes.
            rotating[0] = rotating[0] * _growth(step.positions, *self.query_growth)[..., None, None]
        if self.rope:
            rotating = [self.rope(parameters, step, each) for each in rotating]
        return Prepared([*rotating, *values], gates)

    def _project(self, parameters: Parameters, x: sg.Tensor) -> list[sg.Tensor]:
        """[batch, tokens, heads, size] for each of `_rows`."""
        whole, at, results = parameters.project("attn_qkv", x) if self.fused else None, 0, []
        for part, rows in self._rows().items():
            result = parameters.project(part, x) if whole is None else whole[..., at : at + rows]
            results.append(
                result.reshape(*x.shape[:2], self.heads if part == "attn_q" else self.kv_heads, -1)
            )
            at += rows
        return results

    def mix(self, parameters: Parameters, step: Step, state: State, *inputs: sg.Tensor) -> sg.Tensor:
        q, k, v = (each.transpose(1, 2) for each in (inputs[0], *inputs[-2:]))
        seen: dict[str, Any] = {"causal": True, "window": self.window, "bounds": step.bounds}
        if step.start is not None:
            ring = self._ring in state
            seen = {"mask": self._mask(step, state)} if ring else {"causal": True, "kv_length": _end(step)}
            if self.reuses is None:
                sg.write_cache(state["keys"], k, step.start, wrap=ring)
                sg.write_cache(state["values"], v, step.start, wrap=ring)
            k, v = state["keys"], state["values"]
        sinks = parameters["attn_sinks.weight"] if self.sinks else None
        mixed: sg.Tensor = sg.attention(q, k, v, scale=self.scale, sinks=sinks, **seen)
        return mixed.transpose(1, 2)

    def _mask(self, step: Step, state: State) -> sg.Tensor:
        """Padding is younger than every real query, until later tokens overwrite it."""
        if self._ring not in step.shared:
            own = step.positions.astype("f32")[:, None, :, None]
            age = own - sg.write_cache(state[self._ring], own, step.start, wrap=True).mT
            step.shared[self._ring] = (age >= 0) * (age < self.window)
        return step.shared[self._ring]

    def finish(self, parameters: Parameters, mixed: sg.Tensor, *gates: sg.Tensor) -> sg.Tensor:
        mixed = mixed * sg.sigmoid(gates[0]) if self.output_gate else mixed
        return parameters.project("attn_output", mixed.reshape(*mixed.shape[:2], -1))


def _end(step: Step) -> sg.Tensor:
    """How many rows of a cache hold tokens after this step, with its padding."""
    assert step.start is not None
    end: sg.Tensor = step.start + step.positions.shape[1]
    return end


def _growth(positions: sg.Tensor, beta: float, period: int) -> sg.Tensor:
    # The half keeps rounding from moving a position across a multiple of the period.
    periods = ((positions.astype("f32") + 0.5) * (1 / period)).astype("i32")
    growth: sg.Tensor = sg.log(periods.astype("f32") + 1) * beta + 1
    return growth
