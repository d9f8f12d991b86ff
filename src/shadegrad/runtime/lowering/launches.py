"""Expands the calls of a graph into their launches, with storage for their scratch and error flags."""

from collections import defaultdict
from typing import NamedTuple

from shadegrad.core.launch import Label, Launch, Shader
from shadegrad.core.planner import Slot
from shadegrad.core.view import buffer_sizes
from shadegrad.runtime.execution.slots import Derived, Supply, bind_slots
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.graph import Graph, Virtual

Place = tuple[Storage, int]
"""One buffer of a storage."""


class BoundLaunch(NamedTuple):
    shader: Shader
    launch: Launch
    places: list[Place]
    """What each of its windows looks at."""
    label: Label


def expand(graph: Graph) -> tuple[list[BoundLaunch], dict[str, Storage]]:
    """Also gives the error flags, by message. Each replay derives anew, so nothing is stale."""
    error_flags: defaultdict[str, Storage] = defaultdict(lambda: Virtual([8]))
    derived: defaultdict[Storage, Derived] = defaultdict(dict)

    def new(slot: Slot) -> Storage:
        return call.storages.get(slot.view.slot) or Virtual(buffer_sizes(slot.view), slot.host)

    # The arenas will do better than one call can by itself.
    supply = Supply(new, error_flags.__getitem__, derived.__getitem__, shares=False)
    launches = []
    for call in graph.calls:
        storages = [value.storage for value in call.inputs.values()]
        for value in call.made:
            derived.pop(value.storage, None)
        stages, fresh = bind_slots(call.planned, storages, supply)
        for index in stages:
            stage = call.plan.stages[index]
            for launch, label in zip(stage.launches, call.planned.labels[index], strict=True):
                places = [(storages[window.slot], window.buffer) for window in launch.windows]
                launches.append(BoundLaunch(stage.shader, launch, places, label))
        for known, key, storage in fresh:
            known[key] = storage
    return launches, error_flags
