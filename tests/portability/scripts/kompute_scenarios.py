"""kompute_scenarios.py NAME: plays one scenario on the Kompute backend, and prints what came of it."""

import json
import sys

import numpy as np

import shadegrad as sg
from shadegrad.runtime.backends import kompute
from shadegrad.runtime.backends.vulkan import physical


def staged():
    """The separate host and device copies that a discrete GPU gets."""
    physical.KINDS.update(dict.fromkeys(physical.KINDS, "discrete"))
    device = sg.device("kompute")
    x = sg.tensor(np.arange(64.0), device=device)
    y = x * 2.0 + x
    queue = device._connection.queue
    queue.write(y._storage.buffers[0], 4, np.float32([-1]).data)
    return {"kind": device.kind, "values": (y + 1.0).numpy()[:4].tolist()}


def many_buffers():
    """More sets of buffers than pipelines are kept for, and then all of them freed."""
    kompute.RECORDED_DISPATCHES = 4
    device = sg.device("kompute")
    backend = device._connection.queue.backend
    steps = [sg.tensor(np.zeros(8), device=device)]
    for _ in range(20):
        steps.append(steps[-1] + 1.0)
    values = [float(step.numpy()[0]) for step in steps]
    kept = len(backend._recorded)
    steps.clear()
    device.empty_pool()
    return {"values": values, "kept": kept, "after_freeing": len(backend._recorded)}


def large_tensor():
    """Views that start deep inside a buffer, of a tensor that takes two."""
    device = sg.device("kompute")
    rows = device.limits.buffer_bytes // 4096 + 8
    x = sg.tensor(np.arange(rows, dtype=np.float32).repeat(1024).reshape(rows, 1024), device=device)
    return ((x[-12::2, 5] + 0.5).numpy() - rows).tolist()


def out_of_memory():
    kompute._memory_budget = lambda device: 1 << 20
    try:
        sg.tensor(np.zeros(1 << 20, np.float32), device="kompute")
    except sg.OutOfMemoryError:
        return (sg.tensor([1.0], device="kompute") * 3.0).item()
    return "no error"


print(json.dumps(globals()[sys.argv[1]]()))
