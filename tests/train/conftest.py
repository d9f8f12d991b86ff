"""Short runs on the tiny Llama."""

import pytest
from tiny_run import OPTIONS, RECORDS

from shadegrad.train import finetune
from shadegrad.train.steps import Steps


@pytest.fixture
def run(plain_model, tmp_path):
    return lambda **changes: finetune(plain_model, RECORDS, tmp_path / "adapter.gguf", **OPTIONS | changes)


@pytest.fixture(scope="session")
def unbroken(plain_model, tmp_path_factory):
    return finetune(plain_model, RECORDS, tmp_path_factory.mktemp("run") / "new" / "adapter.gguf", **OPTIONS)


@pytest.fixture
def at_step(monkeypatch):
    """Runs an action during one step, once."""

    def arrange(number, action):
        real, calls = Steps.train, []

        def train(self, *given):
            calls.append(1)
            if len(calls) == number:
                action(self)
            return real(self, *given)

        monkeypatch.setattr(Steps, "train", train)

    return arrange
