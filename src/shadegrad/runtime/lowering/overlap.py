"""Moves each copy over the bus into a barrier group whose other dispatches take as long as it does."""

from collections.abc import Iterator, Sequence

from shadegrad.core.executable import Command, Executable
from shadegrad.runtime.lowering.barriers import Level, placed_accesses

_MOST_PASSED = 128
"""A copy moves past at most this many barriers, which keeps the search short."""


def overlap_transfers(executable: Executable) -> Executable:
    """No dispatch passes one with which it shares bytes, so memory and results stay as they are."""
    host = {index for index, allocation in enumerate(executable.allocations) if allocation.host}
    groups: list[list[Command]] = []
    transfers = []
    for command in executable.commands:
        if command.barrier or not groups:
            groups.append([])
        groups[-1].append(command)
        if any(window.slot in host for window in command.windows):
            transfers.append((len(groups) - 1, command))
    spare = [sum(command.work for command in group) for group in groups]
    """The work of each group that no copy hides behind yet."""
    for at, transfer in transfers:
        spare[at] -= transfer.work
    for at, transfer in transfers:
        groups[at].remove(transfer)
        chosen = max(
            _reachable(groups, at, transfer), key=lambda to: (min(spare[to], transfer.work), -abs(to - at))
        )
        # A GPU starts dispatches in order, so behind a large one a copy would have to wait for a free core.
        groups[chosen].insert(0, transfer)
        spare[chosen] -= transfer.work
    commands: list[Command] = []
    for group in groups:
        for place, command in enumerate(group):
            waits = bool(commands) and not place
            commands.append(command if command.barrier == waits else command._replace(barrier=waits))
    return executable._replace(commands=tuple(commands))


def _reachable(groups: Sequence[Sequence[Command]], at: int, transfer: Command) -> Iterator[int]:
    yield at
    own = Level()
    own.add(placed_accesses(transfer.windows, transfer.shader))
    for others in (range(at + 1, len(groups)), range(at - 1, -1, -1)):
        for index in others[:_MOST_PASSED]:
            if any(own.conflicts(placed_accesses(each.windows, each.shader)) for each in groups[index]):
                break
            yield index
