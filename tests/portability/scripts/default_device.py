"""Where the package lies, which backend it picks, and a softmax from there."""

import json

import numpy as np

import shadegrad as sg

y = sg.softmax(sg.tensor(np.log([1.0, 3.0, 4.0])))
print(json.dumps({"file": sg.__file__, "backend": y.device.backend, "softmax": y.numpy().tolist()}))
