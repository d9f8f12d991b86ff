"""ones.py BACKEND: the subgroup size, and every value that out_prod of 33 x 33 ones gives in 20 runs."""

import json
import sys

import numpy as np

import shadegrad as sg

device = sg.device(sys.argv[1])
ones = sg.tensor(np.ones((33, 33), np.float32), device=device)
values = {}
for schedule in ("portable", "subgroup"):
    with sg.schedule(schedule):
        # All stay alive, so that no run finds the right answer left in a pooled buffer.
        values[schedule] = [sg.out_prod(ones, ones) for _ in range(20)]
seen = {schedule: np.unique([run.numpy() for run in runs]).tolist() for schedule, runs in values.items()}
print(json.dumps({"subgroup_size": device.limits.subgroup_size, **seen}))
