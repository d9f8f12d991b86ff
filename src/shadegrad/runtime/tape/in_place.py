"""Writes into a tensor while gradients are recorded: its base, and so every view of it, gets a new node."""

from collections.abc import Callable, Sequence

from shadegrad.core.dtypes import FLOATS
from shadegrad.core.errors import ArgumentError, GradientError
from shadegrad.core.view import View, repeats
from shadegrad.runtime.executors.current import current
from shadegrad.runtime.settings import taping
from shadegrad.runtime.tape.fingerprints import fingerprint_of, set_fingerprint, version_of
from shadegrad.runtime.tape.gradient_sum import Mirror, store, zero
from shadegrad.runtime.tape.journal import undo_after_capture
from shadegrad.runtime.tape.nodes import Leaf, Node, current_block, edge, refuse_quantized
from shadegrad.runtime.tensor_base import TensorBase


class Overwrite(Node):
    """Its edges go to the source and to the old values that are left, as far as each has a history."""

    __slots__ = ("has_source", "region")
    has_source: bool
    region: View

    def gradients(self, grad: TensorBase) -> Sequence[TensorBase]:
        has_old = len(self.edges) > self.has_source
        if self.region == self.view:
            return [grad]
        mirror = Mirror(grad, self.view, grad.dtype)
        whole, region = mirror[self.view], mirror[self.region]
        store(whole, grad)
        if not has_old:
            return [region]
        of_source = [region.clone()] if self.has_source else []
        zero(region)
        return [*of_source, whole]


def _rescue_saved(into: TensorBase) -> None:
    """Moves what the tape keeps of a storage to a copy, which it cannot tell from the original."""
    storage, view, version = into._storage, into._view, version_of(into._storage)
    alive = [saver() for saver in list(storage.savers or ())]
    savers = [each for each in alive if each and each.tensor is not None and each.version == version]
    if not savers:
        return
    flat = View(view.dtype, (sum(storage.sizes) // view.dtype.block_bytes,), (1,), 0, view.cut)
    copy = type(into)(into._device, current.executor.allocate(into._device, flat), flat)
    store(copy, into.detach()._with(flat))
    set_fingerprint(copy._storage, fingerprint_of(storage))
    copy._storage.born = storage.born
    undo_after_capture(storage, "savers")
    storage.savers = None
    for saved in savers:
        undo_after_capture(saved, "tensor", "restore", "version")
        saved.hold(copy._with(saved.view))


def overwrite(
    op: str, into: TensorBase, source: TensorBase | None, write: Callable[[], object], updating: bool = False
) -> None:
    """Calls `write`, which changes `into`. `updating` is for `+=`, whose source may have saved `into`."""
    check_writable(op, "the destination", into)
    base = into if into._base is None else into._base
    new, old = None if source is None else edge(source), edge(base)
    if not ((new or old) and taping.get()):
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
    token = taping.set(False)
    try:
        if updating:
            _rescue_saved(into)
        write()
    finally:
        taping.reset(token)
    edges = [each for each in (new, old if into.size < base.size else None) if each]
    undo_after_capture(base, "_node")
    base._node = None
    if edges and into.dtype in FLOATS:
        base._node = node = Overwrite(base, edges)
        node.has_source, node.region = new is not None, into._view


def check_writable(op: str, name: str, changed: TensorBase) -> None:
    if repeats(changed._view):
        raise ArgumentError(f"{op}: {name} is a broadcast, which cannot be written; change a clone()")
    block = current_block.get()
    if block and changed._storage.born < block.start:
        raise GradientError(
            f"{op}: under recompute, which runs fn twice, fn may only change tensors that it has made; "
            "write h = h + ... for h += ..., or change a clone()"
        )
