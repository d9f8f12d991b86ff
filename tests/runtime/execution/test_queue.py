"""The queue and the pool, on a backend that only takes notes."""

import signal
from dataclasses import replace

import pytest

import shadegrad as sg
from shadegrad.core.launch import Window
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.backends.base import MAX_BATCH, Adapter
from shadegrad.runtime.execution.pool import Pool
from shadegrad.runtime.execution.queue import Queue, Step
from shadegrad.runtime.execution.storage import Storage


class Notes:
    def __init__(self, room=1 << 40):
        self.submissions, self.events, self.live, self.room = [], [], {}, room

    def submit(self, dispatches, timed=False):
        self.submissions.append(list(dispatches))
        self.events.append("submit")

    def wait(self, timeout, running=0):
        return True

    def write(self, buffer, offset, data):
        self.events.append("write")

    def allocate(self, nbytes):
        if sum(self.live.values()) + nbytes > self.room:
            raise sg.OutOfMemoryError("full")
        self.live[buffer := object()] = nbytes
        return buffer

    def free(self, buffer):
        del self.live[buffer]


def record(queue, reads, writes, work=1, limit=1000):
    windows = tuple(Window(slot, 0, 0, 16) for slot in range(len(reads + writes)))
    step = Step(None, windows, (False,) * len(reads) + (True,) * len(writes), b"", 1, work)
    queue.record([step], [[name] for name in reads + writes], limit)


def pool_on(backend):
    return Pool(Queue(backend), Adapter("notes", "discrete", 0, "", replace(PROFILES["nvidia"]), None))


@pytest.mark.parametrize(
    ("reads", "writes", "barrier"), [("b", "c", True), ("c", "a", True), ("c", "b", True), ("a", "c", False)]
)
def test_a_barrier_comes_before_each_hazard_and_nothing_else(reads, writes, barrier):
    queue = Queue(Notes())
    for access in (("a", "b"), ("x", "y"), (reads, writes)):
        record(queue, *access)
    queue.finish()
    assert [each.barrier for each in queue.backend.submissions[0]] == [False, False, barrier]


def test_submissions_keep_to_the_batch_size_and_the_work_budget():
    queue = Queue(Notes())
    for work in [1] * MAX_BATCH + [400] * 5:
        record(queue, "a", "b", work)
    queue.finish()
    assert [len(each) for each in queue.backend.submissions] == [MAX_BATCH, 2, 2, 1]


def test_an_upload_waits_only_for_work_on_its_buffer():
    queue = Queue(Notes())
    record(queue, "a", "b")
    for buffer in "ca":
        queue.write(buffer, 0, memoryview(bytes(4)))
    assert queue.backend.events == ["write", "submit", "write"]


def test_a_large_upload_goes_in_pieces_and_never_waits_for_an_idle_device():
    class Pieces(Notes):
        def wait(self, timeout, running=0):
            return running or pytest.fail("waited for the device to go idle")

        def write(self, buffer, offset, data):
            self.events.append((offset >> 20, data.nbytes >> 20))

    queue = Queue(Pieces())
    record(queue, "a", "b")
    queue.write("c", 1 << 20, memoryview(bytes(9 << 20)).cast("f"))
    assert queue.backend.events == ["submit", (1, 4), (5, 4), (9, 1)]


def test_ctrl_c_during_a_submission_neither_loses_nor_repeats_it():
    class Interrupted(Notes):
        def submit(self, dispatches, timed=False):
            signal.raise_signal(signal.SIGINT)
            super().submit(dispatches)

    queue = Queue(Interrupted())
    record(queue, "a", "b")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            queue.finish()
    finally:
        signal.signal(signal.SIGINT, previous)
    queue.finish()
    assert len(queue.backend.submissions) == 1


def test_the_pool_reuses_buffers_of_nearby_sizes():
    pool = pool_on(Notes())
    first = Storage(pool, [100_000]).buffers
    assert Storage(pool, [100_001]).buffers == first


def test_the_pool_is_emptied_before_memory_runs_out():
    backend = Notes(room=3 << 20)
    pool = pool_on(backend)
    Storage(pool, [2 << 20])
    kept = Storage(pool, [3 << 19])
    assert list(backend.live) == kept.buffers
    with pytest.raises(sg.OutOfMemoryError, match="delete tensors"):
        Storage(pool, [1 << 20, 1 << 20])
    assert pool.memory().in_use == 3 << 19
