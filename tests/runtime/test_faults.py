"""Nothing that a caller does may abort the process or leave a wrong result."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shadegrad as sg


def test_threads_share_a_device(device):
    def count_up(start):
        total = sg.tensor(np.full(1000, float(start)), device=device)
        for step in range(300):
            total = total + np.ones(1000) if step % 3 else total + 1.0
            if step % 50 == 0:
                assert total[0].item() == start + step + 1
        return set(total.numpy().tolist())

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(count_up, range(6))) == [{start + 300} for start in range(6)]


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(python, device):
    script = f"""
        import os, sys
        x = sg.tensor([1.0], device="{device.spec}") + 1
        if os.fork() == 0:
            for use in (x.numpy, lambda: x + x, lambda: sg.tensor([1], device=x.device), sg.devices):
                try:
                    use()
                except sg.ForkError as error:
                    print("spawn" in str(error), flush=True)
            del x
            sys.exit(0)
        print(os.wait()[1], (x + x).item())
    """
    # The validation layer's own exit handler hangs in a forked child.
    result = python(script, SHADEGRAD_VALIDATE="0")
    assert (result.returncode, result.stdout.split()) == (0, ["True"] * 4 + ["0", "4.0"])


def test_a_fork_before_any_device_is_harmless(python):
    script = """
        import os
        child = os.fork()
        if child:
            os.wait()
        print((sg.tensor([1.0]) + 1).item())
    """
    assert python(script).stdout.split() == ["2.0", "2.0"]


def test_ctrl_c_while_waiting_leaves_the_device_and_its_work_whole(python, device):
    script = f"""
        import signal
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = sg.tensor(np.ones((1024, 1024)), device="{device.spec}")
        y = x @ x
        y.device.synchronize()
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            while True:
                y = x @ x
                y.device.synchronize()
        except KeyboardInterrupt:
            print("interrupted", np.unique(y.numpy()), np.unique((y + x).numpy()))
    """
    assert python(script).stdout == "interrupted [1024.] [1025.]\n"


def test_exit_with_live_tensors_and_running_work(python, device):
    script = f"""
        x = sg.tensor(np.ones((1024, 1024)), device="{device.spec}")
        cycle = [x @ x, x + 1]
        cycle.append(cycle)
    """
    result = python(script)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("many", [10_000, pytest.param(100_000, marks=pytest.mark.heavy)])
def test_memory_is_flat_over_many_calls(device, many):
    x = sg.tensor(np.ones(64), device=device)

    def state_after(calls):
        y = x
        for _ in range(calls):
            y = y + x
        assert y[0].item() == calls + 1
        del y
        gc.collect()
        memory = device.memory()
        return memory.in_use + memory.pooled, sys.getallocatedblocks()

    (device_before, host_before), (device_after, host_after) = state_after(2000), state_after(many)
    assert device_after == device_before
    assert host_after - host_before < 2000


def test_an_absurd_allocation_is_refused_and_the_device_goes_on(device):
    column = sg.tensor(np.ones((400_000, 1)), device=device)
    with pytest.raises(sg.OutOfMemoryError, match="smaller batch"):
        column + column.mT
    assert (column[0] + 1).item() == 2


def test_a_lost_device_raises_a_typed_error_from_every_call(python):
    script = """
        x = sg.tensor([1.0], device="webgpu")
        (x + 1).numpy()
        backend = x.device._connection.queue.backend
        backend._lib.wgpuDeviceDestroy(backend._device.handle)
        upload = lambda: sg.tensor([2], device=x.device)
        for use in (lambda: (x + 1).numpy(), x.numpy, x.device.synchronize, upload):
            try:
                use()
            except sg.DeviceLostError:
                print("lost")
    """
    result = python(script)
    assert (result.returncode, result.stdout.split()) == (0, ["lost"] * 4)


def test_a_bad_index_reaches_its_caller_even_if_another_thread_reads_first(device):
    loss = sg.cross_entropy(sg.tensor(np.zeros((1, 4)), device=device), [9])
    with ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(loss.numpy).exception(), sg.OutOfRangeError)
    with pytest.raises(sg.OutOfRangeError, match="holds 9"):
        loss.numpy()
    assert np.isnan(loss.item())
