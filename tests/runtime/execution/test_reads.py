"""A read-back takes its bytes and all error flags at once, and can be finished after later work is queued."""

import gc
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.runtime.backends.base import READ_BYTES
from shadegrad.runtime.execution.connection import Connection
from shadegrad.runtime.execution.error_flags import ErrorFlags, new_error_flag
from shadegrad.runtime.execution.gather import Gather


@pytest.fixture(scope="module", params=["vulkan", "webgpu"])
def connection(request):
    return Connection(sg.device(request.param)._adapter, request.param)


def stored(connection, *sizes):
    data = np.random.default_rng(0).integers(256, size=sum(sizes), dtype=np.uint8)
    return connection.store(sizes, data), data


def report(connection, flag, value):
    """Does what a kernel does that meets this index."""
    flag.upload(connection.queue, np.array([1, value], np.int32).view(np.uint8))


def check(flags):
    flags.finish_read(flags.start_read())


def test_any_ranges_come_back_whatever_their_alignment_and_size(connection):
    storage, data = stored(connection, 1022, 2 * READ_BYTES + 6, 64)
    bounds = [(1, 2), (1000, 1030), (7, 7), (3, len(data) - 1), (1022, 1026)]
    gather = Gather(connection.queue, [storage.regions(*each) for each in bounds])
    gather.start()
    storage.upload(connection.queue, ~data)
    for (start, end), got in zip(bounds, gather.finish(), strict=True):
        assert np.array_equal(got, data[start:end])


def test_more_reads_than_staging_buffers_can_be_open_and_end_in_any_order(connection):
    storage, _ = stored(connection, 4)
    gathers = [Gather(connection.queue, [storage.regions(0, 4)]) for _ in range(7)]
    for value, gather in enumerate(gathers):
        storage.upload(connection.queue, np.full(4, value, np.uint8))
        gather.start()
    assert [gathers[at].finish()[0][0] for at in (5, 0, 6, 3, 3)] == [5, 0, 6, 3, 3]


def test_each_error_is_raised_once_although_later_work_shares_its_flag(connection):
    flags, flag, reads = ErrorFlags(connection), new_error_flag(connection), []
    for value in (5, None, 7):
        flags.watch("id {}", flag)
        if value:
            report(connection, flag, value)
        reads.append(flags.start_read())
    flags.watch("id {}", flag)
    report(connection, flag, 8)
    with pytest.raises(sg.OutOfRangeError, match=r"^id 5$"):
        flags.finish_read(reads[0])
    flags.finish_read(reads[1])
    with pytest.raises(sg.OutOfRangeError, match=r"^id 7$"):
        flags.finish_read(reads[2])
    with pytest.raises(sg.OutOfRangeError, match=r"^id 8$"):
        check(flags)
    check(flags)


def test_the_error_of_an_abandoned_read_reaches_the_next_reader_and_its_own_thread(connection):
    flags = ErrorFlags(connection)
    report(connection, flags.arm("id {}"), 5)
    flags.start_read()
    with ThreadPoolExecutor(1) as pool:
        assert str(pool.submit(check, flags).exception()) == "id 5"
    with pytest.raises(sg.OutOfRangeError, match=r"^id 5$"):
        check(flags)
    check(flags)


@pytest.mark.parametrize("call", ["wait", "start_read", "finish_read"])
def test_ctrl_c_loses_no_error(connection, monkeypatch, call):
    flags, backend = ErrorFlags(connection), connection.queue.backend
    report(connection, flags.arm("id {}"), 5)
    real, previous = getattr(backend, call), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(backend, call, lambda *given: signal.raise_signal(signal.SIGINT) or real(*given))
            check(flags)
    finally:
        signal.signal(signal.SIGINT, previous)
    with pytest.raises(sg.OutOfRangeError, match=r"^id 5$"):
        check(flags)
    check(flags)


def test_a_tensor_and_all_error_flags_are_one_read_back(device, monkeypatch):
    table = sg.tensor(np.eye(4), device=device)
    ids = sg.tensor([3], device=device)
    rows = sg.embedding(ids, table) + sg.embedding(ids - 1, table[:3])
    backend, reads = device._connection.queue.backend, []
    real = backend.start_read
    monkeypatch.setattr(backend, "start_read", lambda *given: reads.append(len(given[1])) or real(*given))
    assert rows.numpy().tolist() == [[0, 0, 1, 1]]
    assert rows[0, 2].item() == 1
    assert reads == [3, 1]


def test_reading_frees_the_recordings_of_plans_that_are_gone(device):
    x = sg.tensor(np.eye(4), device=device)
    queue = device._connection.queue
    gc.collect()
    device.synchronize()
    before = len(queue._recordings)
    result = sg.capture(lambda: x + x)()
    gc.collect()
    assert result.numpy().sum() == 8 and len(queue._recordings) == before
