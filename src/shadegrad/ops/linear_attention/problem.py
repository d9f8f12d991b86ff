"""The checked arguments of the gated delta rule, as its kernels see them."""

from typing import Any, NamedTuple

from shadegrad.core.errors import ArgumentError
from shadegrad.core.kernel import Constant
from shadegrad.core.limits import Limits
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.linear_attention.sequences import Sequences, describe_sequences

L2_EPS = 1e-6
MOST_DK, MOST_DV = 256, 1024
HEAD_ORDERS = ("grouped", "tiled")


class Problem(NamedTuple):
    """Kernels see each tensor with three batch axes: the sequence, the key head, and its value heads."""

    q: View
    k: View
    v: View
    g: View
    beta: View
    sequences: Sequences
    scale: float
    l2_norm: bool
    tiled: bool

    @property
    def dk(self) -> int:
        return self.k.shape[3]

    @property
    def dv(self) -> int:
        return self.v.shape[3]

    @property
    def state_shape(self) -> Shape:
        return self.v.shape[0], self.v.shape[2], self.dk, self.dv

    @property
    def params(self) -> dict[str, int | float]:
        return {"length": self.sequences.tokens, "scale": self.scale, "l2_norm": int(self.l2_norm)}

    def constants(self, limits: Limits) -> dict[str, Constant]:
        """A GPU hides latency with several loads in flight, which rows that are not aligned have anyway.

        A CPU would only take longer to compile them.
        """
        unrolls = self.q.aligned(4) and self.k.aligned(4) and self.v.aligned(4) and not limits.software
        return {"L2_EPS": L2_EPS, "UNROLL": 4 if unrolls and "vector_loads" in limits.features else 1}

    def by_head(self, view: View, axis: int) -> View:
        """With the heads on `axis` as the second and third axes. Queries and keys broadcast on the third."""
        view = view.permute([0, axis, *(each for each in range(1, view.ndim) if each != axis)])
        key_heads = self.k.shape[2]
        group = view.shape[1] // key_heads
        if self.tiled:
            return view.unflatten(1, group, key_heads).transpose(1, 2)
        return view.unflatten(1, key_heads, group)


def describe(
    op: str,
    q: View,
    k: View,
    v: View,
    g: View,
    beta: View,
    state: View | None = None,
    bounds: View | None = None,
    lengths: View | None = None,
    scale: Any = None,
    l2_norm: Any = False,
    head_order: Any = "grouped",
) -> Problem:
    for name, view in {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state}.items():
        if view:
            checks.typed(name, view)
    checks.with_axes("q", q, 4, "[batch, tokens, key heads, dk]", 4)
    checks.with_axes("v", v, 4, "[batch, tokens, value heads, dv]", 4)
    (batch, tokens, key_heads, dk), (heads, dv) = q.shape, v.shape[2:]
    checks.shaped("k", k, q.shape, "the shape of q")
    checks.shaped("v", v, (batch, tokens, heads, dv), "with the batch and the tokens of q")
    for name, view in (("g", g), ("beta", beta)):
        checks.shaped(name, view, v.shape[:3], "which is [batch, tokens, value heads]")
    if not (key_heads and heads) or heads % key_heads:
        raise ArgumentError(
            f"v has {heads} heads and k has {key_heads}; each key head must serve the same number of value "
            "heads, and at least one"
        )
    checks.whole("the head size of q and k", dk, 1, MOST_DK)
    checks.whole("the head size of v", dv, 1, MOST_DV)
    if state:
        checks.shaped("state", state, (batch, heads, dk, dv), "which is [batch, value heads, dk, dv]")
    return Problem(
        q,
        k,
        v,
        g,
        beta,
        describe_sequences(op, (batch,), tokens, state, bounds, lengths),
        dk**-0.5 if scale is None else checks.number("scale", scale),
        checks.flag("l2_norm", l2_norm),
        checks.one_of("head_order", head_order, HEAD_ORDERS) == "tiled",
    )
