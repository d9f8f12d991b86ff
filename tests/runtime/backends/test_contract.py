"""What every backend owes the runtime, checked with tiny shaders written for the purpose.

Run as a script, this file plays one of the scenarios that need a process of their own.
"""

import gc
import itertools
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from backend_rig import BACKENDS, LANES, ROW, Rig, adapters, play

from shadegrad.core.errors import DeviceError, NoDeviceError, OutOfMemoryError, ShaderError
from shadegrad.core.limits import BASELINE_FEATURES, FEATURES
from shadegrad.core.module import MAX_PARAMS_BYTES
from shadegrad.runtime.backends.base import MAX_BATCH, MAX_IN_FLIGHT


@pytest.fixture(params=BACKENDS)
def name(request):
    return request.param


@pytest.fixture
def rig(name):
    rig = Rig(name)
    yield rig
    assert rig.backend.wait(60)


def test_adapters_describe_themselves(name):
    for adapter in adapters(name):
        limits = adapter.limits
        assert adapter.name and adapter.driver
        assert limits.software == (adapter.kind == "software")
        assert BASELINE_FEATURES <= limits.features <= FEATURES.keys()
        assert limits.invocations >= 128 and limits.shared_bytes >= 16384 and limits.groups >= 65535
        assert min(limits.binding_bytes, limits.buffer_bytes) >= 1 << 27
        assert 256 % limits.binding_alignment == 0


@pytest.mark.parametrize("count", [1, 1023, (1 << 20) + 1, 7_000_001])
def test_bytes_come_back(rig, count):
    values = np.random.default_rng(count).integers(1 << 32, size=count + 3, dtype=np.uint32)
    buffer = rig.backend.allocate(values.nbytes + 8)
    rig.backend.write(buffer, 8, values.data)
    assert np.array_equal(rig.download(buffer, count, offset=20), values[3:])


def test_write_takes_a_copy(rig):
    values = np.arange(LANES, dtype=np.uint32)
    buffer = rig.upload(values)
    values[:] = 0
    assert rig.download(buffer).tolist() == list(range(LANES))


def test_the_last_of_many_overlapping_writes_wins(rig):
    rng, expected = np.random.default_rng(0), np.zeros(LANES, np.uint32)
    buffer = rig.upload(expected)
    for value in range(5000):
        start = int(rng.integers(LANES - 4))
        expected[start : start + 4] = value
        rig.backend.write(buffer, 4 * start, expected[start : start + 4].data)
    assert np.array_equal(rig.download(buffer), expected)


def test_bindings_have_offsets_and_may_share_a_buffer(rig):
    source, out = rig.upload(np.arange(3 * LANES)), rig.filled(7, 3 * LANES)
    rig.submit(rig.add((source, ROW, ROW), (source, 2 * ROW, ROW), (out, ROW, ROW), 5))
    sums = [2 * lane + 3 * LANES + 5 for lane in range(LANES)]
    assert rig.download(out, 3 * LANES).tolist() == [7] * LANES + sums + [7] * LANES


@pytest.mark.parametrize("sizes", [[16], [MAX_PARAMS_BYTES], [16, 272, MAX_PARAMS_BYTES, 256]])
def test_each_dispatch_of_a_full_batch_has_its_own_parameters(rig, sizes):
    zero, pair = rig.filled(0), [rig.filled(0), rig.filled(0)]
    chain = [
        rig.add(pair[n % 2], zero, pair[1 - n % 2], n * n, params_bytes=sizes[n % len(sizes)])
        for n in range(MAX_BATCH)
    ]
    rig.submit(*chain)
    assert set(rig.download(pair[0])) == {sum(n * n for n in range(MAX_BATCH))}


def test_writes_and_submissions_keep_their_order(rig):
    source, out = rig.filled(0), rig.filled(0, 50 * LANES)
    for n in range(50):
        rig.backend.write(source, 0, np.full(LANES, n, np.uint32).data)
        rig.submit(rig.add(source, source, (out, n * ROW, ROW), 1000 * n, barrier=False))
    rig.backend.write(out, 49 * ROW, np.zeros(LANES, np.uint32).data)
    assert rig.download(out, 50 * LANES)[::LANES].tolist() == [1002 * n for n in range(49)] + [0]


def test_a_freed_buffer_leaves_no_binding_behind(rig):
    out = rig.filled(0)
    for value in range(20):
        source = rig.filled(value)
        rig.submit(rig.add(source, source, out))
        assert set(rig.download(out)) == {2 * value}
        rig.backend.free(source)


def test_the_binding_cache_is_bounded(rig, monkeypatch):
    monkeypatch.setattr("shadegrad.runtime.backends.bindings.CACHED_GROUPS", 400)
    rows = 16 * MAX_BATCH
    one, out = rig.filled(1), rig.filled(0, rows * LANES)
    for first in range(0, rows, MAX_BATCH):
        batch = range(first, first + MAX_BATCH)
        rig.submit(*(rig.add(one, one, (out, n * ROW, ROW), n, barrier=False) for n in batch))
    assert rig.download(out, rows * LANES)[::LANES].tolist() == [n + 2 for n in range(rows)]
    assert len(rig.backend._bindings) == 400
    rig.backend.free(out)
    assert len(rig.backend._bindings) == 0
    assert out not in rig.backend._bindings._users


def test_more_buffers_than_a_driver_has_allocations(rig):
    buffers = [rig.filled(value, 4) for value in range(5000)]
    assert [rig.download(buffer, 4)[0] for buffer in buffers[::499]] == list(range(0, 5000, 499))


def test_an_impossible_buffer_is_out_of_memory(rig):
    with pytest.raises(OutOfMemoryError):
        rig.backend.allocate(rig.adapter.limits.buffer_bytes + 4)
    assert set(rig.download(rig.filled(3))) == {3}


def test_bad_code_is_a_shader_error(rig):
    with pytest.raises(ShaderError):
        rig.backend.compile("nonsense" if rig.backend.language == "wgsl" else b"nonsense", [True])
    assert set(rig.download(rig.filled(3))) == {3}


def test_a_read_gathers_and_clears_in_its_place_among_later_work(rig):
    one, out, flag = rig.filled(1), rig.filled(0), rig.filled(7)
    regions, first, second = [(out, 8, 4), (flag, 4, 12)], np.empty(4, np.uint32), np.empty(4, np.uint32)
    rig.submit(rig.add(one, one, out))
    rig.backend.start_read(0, regions, cleared=[(flag, 4, 8)])
    rig.submit(rig.add(one, flag, out, 10))
    rig.backend.start_read(1, regions)
    rig.backend.write(out, 0, memoryview(bytes(ROW)))
    assert rig.backend.finish_read(1, second.data, 60) and rig.backend.finish_read(0, first.data, 60)
    assert (first.tolist(), second.tolist()) == ([2, 7, 7, 7], [11, 0, 0, 7])


def test_a_read_that_is_never_finished_gives_way_to_the_next(rig):
    rig.backend.start_read(0, [(rig.filled(1), 0, ROW)])
    rig.read(rig.filled(2), 0, values := np.empty(LANES, np.uint32))
    assert set(values) == {2}


def test_wait_gives_up_at_its_timeout(rig):
    assert rig.backend.wait(0)
    rig.start_slow_work()
    assert rig.backend.wait(0, running=1)
    assert not rig.backend.wait(0)


def test_timestamps_belong_to_the_last_timed_submission(rig):
    assert "timestamps" in rig.adapter.limits.features
    with pytest.raises(DeviceError, match="timed"):
        rig.backend.elapsed()
    one, out = rig.filled(1), rig.filled(0)
    rig.submit(rig.add(one, one, out, rounds=10_000), timed=True)
    assert rig.backend.wait(60)
    seconds = rig.backend.elapsed()
    assert 0 < seconds < 600
    for _ in range(2 * MAX_IN_FLIGHT):
        rig.submit(rig.add(one, one, out))
    assert rig.backend.wait(60)
    assert rig.backend.elapsed() == seconds


def test_a_device_opens_without_optional_features(name):
    rig = Rig(name, without=FEATURES)
    one, out = rig.filled(1), rig.filled(0)
    rig.submit(rig.add(one, one, out), timed=True)
    assert set(rig.download(out)) == {2}


def interrupted(action, at):
    """Run `action`, with Ctrl-C at the `at`-th entry to or return from a function."""
    events = itertools.count()

    def interrupt(frame, event, argument):
        if event != "c_call" and "shadegrad" in frame.f_globals["__name__"] and next(events) == at:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("call", ["wait", "read"])
def test_an_interrupt_anywhere_leaves_the_backend_usable(rig, call):
    source, out, scratch = rig.filled(0), rig.filled(0), np.empty(LANES, np.uint32)
    gc.collect()  # Or the interrupt may land in the closing of an earlier test's device.
    interrupts = 0
    for at in range(150):
        rig.submit(rig.add(source, source, out, 1))
        rig.backend.write(source, 0, np.full(LANES, at + 1, np.uint32).data)
        if call == "wait":
            interrupts += interrupted(lambda: rig.backend.wait(60), at)
        else:
            assert rig.backend.wait(60)
            interrupts += interrupted(lambda: rig.read(source, 0, scratch), at)
        assert set(rig.download(out)) == {2 * at + 1}
        assert set(rig.download(source)) == {at + 1}
    assert interrupts > 10


def test_an_interrupted_wait_for_a_read_can_be_repeated(rig):
    source, values = rig.filled(0), np.empty(LANES, np.uint32)
    gc.collect()
    for at in range(30):
        rig.backend.write(source, 0, np.full(LANES, at, np.uint32).data)
        rig.backend.start_read(0, [(source, 0, ROW)])
        # Most of the first events then come after the read has ended, when it is answered.
        time.sleep(0.002)
        interrupted(lambda: rig.backend.finish_read(0, values.data, 60), at)
        assert rig.backend.finish_read(0, values.data, 60) and set(values) == {at}


def leave_with_work_running(name):
    global survivor
    survivor = Rig(name)
    survivor.start_slow_work()
    survivor.filled(1)


def drop_a_device_with_work_running(name):
    Rig(name).start_slow_work()
    gc.collect()


def leave_a_forked_child(name):
    leave_with_work_running(name)
    if hasattr(os, "fork") and (child := os.fork()):
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "scenario", [leave_with_work_running, drop_a_device_with_work_running, leave_a_forked_child]
)
def test_the_process_exits_cleanly(name, scenario):
    # The validation layer's own exit handler waits for a thread that a forked child does not have.
    environment = {"SHADEGRAD_VALIDATE": "0"} if scenario is leave_a_forked_child else {}
    assert "Traceback" not in play(scenario, name, **environment).stderr


def find_no_driver(name):
    with pytest.raises(NoDeviceError, match="apt install libvulkan1 mesa-vulkan-drivers"):
        adapters(name)


def test_without_a_driver_the_error_says_what_to_install(name):
    nothing = dict.fromkeys(
        ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"], "missing.json"
    )
    play(find_no_driver, name, **nothing)


def resident_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmRSS"))


def submit_many_times(name):
    rig = Rig(name)
    one, out = rig.filled(1), rig.filled(0)
    dispatch, word, resident = rig.add(one, one, out), memoryview(bytes(4)), []
    for _ in range(10):
        for _ in range(10_000):
            rig.backend.write(one, 0, word)
            rig.submit(dispatch)
        rig.download(out)
        resident.append(resident_bytes())
    assert resident[-1] - resident[0] < 2 << 20, resident


@pytest.mark.heavy
def test_memory_stays_flat_over_many_submissions(name):
    play(submit_many_times, name)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
