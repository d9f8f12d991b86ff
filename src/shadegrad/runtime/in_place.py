"""Writes into a tensor while gradients are recorded: its base, and so every view of it, gets a new node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from shadegrad.core.dtypes import FLOATS
from shadegrad.core.errors import GradientError
from shadegrad.core.view import View
from shadegrad.runtime.gradient_sum import Mirror
from shadegrad.runtime.registry import BUILT_IN
from shadegrad.runtime.tape import Leaf, Node, current_block, edge, recording, refuse_quantized, repeats

if TYPE_CHECKING:
    from shadegrad.runtime.tensor import Tensor


class Overwrite(Node):
    """Its edges go to the source, if `has_source`, and to the old values, if any edge is left."""

    __slots__ = ("has_source", "region")
    has_source: bool
    region: View

    def gradients(self, grad: Tensor) -> Sequence[Tensor]:
        if self.region == self.view and len(self.edges) == self.has_source:
            return [grad]
        mirror = Mirror(grad, self.view, grad.dtype)
        whole, region = mirror[self.view].copy_(grad), mirror[self.region]
        if len(self.edges) == self.has_source:
            return [region]
        of_source = [region.clone()] if self.has_source else []
        region.zero_()
        return [*of_source, whole]


def _rescue_saved(into: Tensor) -> None:
    """Moves what the tape keeps of a storage to a copy, which it cannot tell from the original."""
    storage, view = into._storage, into._view
    alive = [saver() for saver in list(storage.savers or ())]
    savers = [each for each in alive if each and each.tensor is not None and each.version == storage.version]
    if not savers:
        return
    flat = View(view.dtype, (sum(storage.sizes) // view.dtype.block_bytes,), (1,), 0, view.cut)
    copy = type(into)(into._device, into._device._allocate(storage.sizes), flat)
    BUILT_IN["copy"].run({"source": into.detach()._with(flat), "into": copy})
    copy._storage.version, copy._storage.born = storage.version, storage.born
    storage.savers = None
    for saved in savers:
        saved.hold(copy._with(saved.view))


def overwrite(
    op: str, into: Tensor, source: Tensor | None, write: Callable[[], object], updating: bool = False
) -> None:
    """Calls `write`, which changes `into`. With `updating`, `source` was computed from it, as for `+=`."""
    base = into if into._base is None else into._base
    new, old = None if source is None else edge(source), edge(base)
    if not ((new or old) and recording.get()):
        write()
        return
    refuse_quantized(op, "source", into)
    if type(base._node) is Leaf:
        raise GradientError(
            f"{op}: the destination is a leaf that requires a gradient, or a view of one; change it under "
            "no_grad(), or change a clone()"
        )
    if repeats(base._view):
        raise GradientError(f"{op}: the destination is part of a broadcast; change a clone()")
    refuse_outside_block(op, into)
    token = recording.set(False)
    try:
        if updating:
            _rescue_saved(into)
        write()
    finally:
        recording.reset(token)
    if into.dtype in FLOATS:
        covered = updating and new and into.size == base.size
        base._node = node = Overwrite(base, [each for each in (new, None if covered else old) if each])
        node.has_source, node.region = new is not None, into._view


def refuse_outside_block(op: str, changed: Tensor) -> None:
    block = current_block.get()
    if block and changed._storage.born < block.start:
        raise GradientError(
            f"{op}: under recompute, which runs fn twice, fn may only change tensors that it has made; "
            "write h = h + ... for h += ..., or change a clone()"
        )
