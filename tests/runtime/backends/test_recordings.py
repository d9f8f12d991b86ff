"""What every backend owes the runtime for `record`, `replay` and `discard`."""

from functools import partial

import numpy as np
import pytest
from backend_rig import BACKENDS, LANES, ROW, Rig

from shadegrad.core.errors import DeviceError, OutOfMemoryError
from shadegrad.core.module import MAX_PARAMS_BYTES
from shadegrad.runtime.backends.base import MAX_BATCH, MAX_IN_FLIGHT, Backend

native = pytest.mark.parametrize("rig", BACKENDS, indirect=True)


@pytest.fixture(params=[*BACKENDS, "vulkan-default"])
def rig(request):
    """The last has the methods that a backend inherits, as Kompute does."""
    name, _, default = request.param.partition("-")
    rig = Rig(name)
    for method in ("record", "replay", "discard") if default else ():
        setattr(rig.backend, method, partial(getattr(Backend, method), rig.backend))
    yield rig
    assert rig.backend.wait(60)


def replay(rig, recording):
    assert rig.backend.wait(60, MAX_IN_FLIGHT - 1)
    rig.backend.replay(recording)


def test_a_long_chain_is_replayed_while_it_is_still_running(rig):
    zero, pair, count = rig.filled(0), [rig.filled(0), rig.filled(0)], 3 * MAX_BATCH + 2
    sizes = [16, 272, MAX_PARAMS_BYTES]
    recording = rig.backend.record(
        [
            rig.add(pair[n % 2], zero, pair[1 - n % 2], n * n, barrier=n > 0, params_bytes=sizes[n % 3])
            for n in range(count)
        ]
    )
    assert set(rig.download(pair[0])) == {0}
    for _ in range(10):
        replay(rig, recording)
    assert set(rig.download(pair[0])) == {10 * sum(n * n for n in range(count))}


def test_replays_keep_their_order_with_writes_and_submissions(rig):
    source, between, middle, out = *(rig.filled(0) for _ in range(3)), rig.filled(0, 30 * LANES)
    first = rig.backend.record([rig.add(source, source, between, 1, barrier=False)])
    second = rig.backend.record([rig.add(between, source, middle, 10, barrier=False)])
    for n in range(30):
        rig.backend.write(source, 0, np.full(LANES, n, np.uint32).data)
        replay(rig, first)
        replay(rig, second)
        rig.submit(rig.add(middle, middle, (out, n * ROW, ROW), barrier=False))
    assert rig.download(out, 30 * LANES)[::LANES].tolist() == [6 * n + 22 for n in range(30)]


def test_an_empty_recording_does_nothing(rig):
    out, recording = rig.filled(3), rig.backend.record([])
    replay(rig, recording)
    assert set(rig.download(out)) == {3}
    rig.backend.discard(recording)


@native
def test_a_recording_outlives_the_binding_cache_and_other_recordings(rig):
    one, out, other = rig.filled(1), rig.filled(0), rig.filled(0)
    dispatch = rig.add(one, one, out, 5)
    rig.submit(dispatch)
    kept, gone = rig.backend.record([dispatch]), rig.backend.record([dispatch])
    assert rig.backend.wait(60)
    rig.backend.discard(gone)
    rig.backend._bindings.forget(out)
    rig.submit(rig.add(one, one, other, 1), rig.add(out, one, other, 2))
    rig.backend.write(one, 0, np.full(LANES, 10, np.uint32).data)
    replay(rig, kept)
    assert (set(rig.download(out)), set(rig.download(other))) == ({25}, {10})


@native
def test_a_discarded_recording_leaves_nothing_behind(rig, monkeypatch):
    # Nor does it lose any of its own bindings before, however many they are.
    monkeypatch.setattr("shadegrad.runtime.backends.bindings.CACHED_GROUPS", 10)
    one, out, owned = rig.filled(1), rig.filled(0, 100 * LANES), []
    dispatches = [rig.add(one, one, (out, n * ROW, ROW), n, barrier=False) for n in range(100)]
    for replays in (1, 0, 2, 0):
        recording = rig.backend.record(dispatches)
        for _ in range(replays):
            replay(rig, recording)
        assert not replays or rig.backend.wait(60)
        rig.backend.discard(recording)
        owned.append(set(rig.backend._device._owned))
    assert all(each == owned[0] for each in owned)
    rig.backend.discard(recording)
    with pytest.raises(DeviceError, match="discarded"):
        rig.backend.replay(recording)
    assert rig.download(out, 100 * LANES)[::LANES].tolist() == list(range(2, 102))


@native
def test_a_recording_that_fails_leaves_nothing_behind(rig, monkeypatch):
    one, out = rig.filled(1), rig.filled(0)
    rig.submit(dispatch := rig.add(one, one, out))
    layout, before = dispatch.pipeline.layout, set(rig.backend._device._owned)
    original = layout.bind

    def full_at_the_second(bindings, params):
        if bindings != dispatch.bindings:
            raise OutOfMemoryError("no room")
        return original(bindings, params)

    monkeypatch.setattr(layout, "bind", full_at_the_second)
    with pytest.raises(OutOfMemoryError):
        rig.backend.record([dispatch, rig.add(out, out, one)])
    assert set(rig.backend._device._owned) == before
    assert set(rig.download(out)) == {2}


@pytest.mark.parametrize("name", BACKENDS)
def test_closing_takes_running_recordings_along(name):
    rig = Rig(name)
    one, out = rig.filled(1), rig.filled(0)
    replay(rig, recording := rig.backend.record([rig.add(one, one, out, rounds=10_000)]))
    rig.backend._close()
    assert not rig.backend._device._owned
    with pytest.raises(DeviceError, match="closed"):
        rig.backend.replay(recording)
    rig.backend.discard(recording)
