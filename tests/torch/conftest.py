"""PyTorch is loaded by fixtures, as the quick tests are collected without it."""

import importlib

import pytest

from shadegrad.testing.compare import nmse


@pytest.fixture(scope="session")
def torch():
    return importlib.import_module("torch")


@pytest.fixture(scope="session")
def sgt():
    return importlib.import_module("shadegrad.torch")


@pytest.fixture
def normal(torch):
    """Gives seeded leaves."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(dtype).requires_grad_()

    return draw


@pytest.fixture
def distance():
    """The NMSE between PyTorch's tensors."""
    return lambda got, want: nmse(got.detach().double().numpy(), want.detach().double().numpy())
