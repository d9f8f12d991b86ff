import gc

import pytest

import shadegrad as sg


@pytest.fixture
def settled_device():
    """For counting bytes: what earlier tests left behind is freed now, not in the middle of the count."""
    device = sg.device("vulkan")
    gc.collect()
    device.synchronize()
    return device
