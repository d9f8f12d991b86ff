"""Runs that are shared among processes on this machine's loopback."""

import importlib
import json
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_run
from tiny_pairs import PAIRS
from tiny_run import RECORDS

import shadegrad as sg
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.sources.opening import open_model
from shadegrad.train import finetune, ranks
from shadegrad.train.results import checkpoint

OPTIONS = tiny_run.OPTIONS | {"num_epochs": 3}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
LOOPBACK = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def torchrun(*arguments, folder):
    return subprocess.run(
        [*TORCHRUN, *LOOPBACK, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=280,
    )


def run_command(model, folder, *more):
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    command = ["finetune", model, "-f", "chats.jsonl", "--output-adapter", "adapter.gguf", *tiny_run.FLAGS]
    return torchrun("-m", "shadegrad", *command, "--num-epochs=3", *more, folder=folder)


def run_script(model, folder, script):
    """In the script, `run` is the short run and `at_step` arranges for an action during one step."""
    preamble = f"""
        import os, signal
        import shadegrad as sg
        from shadegrad.train import finetune, steps
        rank, real, records = int(os.environ["RANK"]), steps.Steps.train, {RECORDS!r}
        pairs = {PAIRS!r}
        def run(data=records, output="adapter.gguf", **changes):
            return finetune({str(model)!r}, data, output, **{OPTIONS!r} | changes)
        def at_step(number, action):
            counts = iter(range(1, 100))
            steps.Steps.train = lambda *given: (next(counts) == number and action(), real(*given))[1]
    """
    (folder / "script.py").write_text(textwrap.dedent(preamble) + textwrap.dedent(script))
    return torchrun("script.py", folder=folder)


def last_checkpoint(folder):
    return checkpoint.load(max((folder / "adapter-checkpoints").iterdir()))


@pytest.fixture(scope="module")
def alone(plain_model, tmp_path_factory):
    """The end of a run on one rank at twice the batch."""
    folder = tmp_path_factory.mktemp("alone")
    finetune(plain_model, RECORDS, folder / "adapter.gguf", **OPTIONS | {"batch": 2 * OPTIONS["batch"]})
    return last_checkpoint(folder)


def assert_ends_as(expected, folder, model):
    adapter = read_adapter(folder / "adapter.gguf", open_model(model, progress=False))
    np.testing.assert_allclose(adapter.flat(), expected.weights.flat(), rtol=0, atol=1e-5)
    ours, theirs = last_checkpoint(folder).history.columns(), expected.history.columns()
    for name in ("step", "loss", "held_out_loss", "grad_norm", "tokens"):
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5)


@pytest.mark.heavy
def test_two_ranks_give_the_adapter_of_one_at_twice_the_batch(plain_model, alone, tmp_path):
    result = run_command(plain_model, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "rank 1 of 2: training" in result.stderr
    assert result.stderr.count("wrote adapter.gguf") == 1
    assert_ends_as(alone, tmp_path, plain_model)


@pytest.mark.heavy
def test_a_dead_rank_fails_the_job_which_then_resumes(plain_model, alone, tmp_path):
    script = """
        # Only rank 1's clock says that a checkpoint is due.
        from shadegrad.train import loop
        loop._SAVE_SECONDS *= rank != 1
        at_step(3, lambda: rank == 1 and os.kill(os.getpid(), signal.SIGKILL))
        run(checkpoint_save_steps=0)
    """
    failed = run_script(plain_model, tmp_path, script)
    assert failed.returncode == 1
    assert "rank 0 lost another after step 2" in failed.stderr
    assert "step-000002.safetensors. Repeat the command with --auto-resume" in failed.stderr
    assert not (tmp_path / "adapter.gguf").exists()

    resumed = run_command(plain_model, tmp_path, "--auto-resume")
    assert "resuming after step 2" in resumed.stderr
    assert_ends_as(alone, tmp_path, plain_model)


@pytest.mark.heavy
def test_ranks_refuse_and_stop_together_and_one_can_go_on(plain_model, alone, tmp_path):
    script = """
        run(pairs, "pairs/adapter.gguf", loss="dpo", num_epochs=1)
        try:
            run(records[rank:], num_epochs=3 + rank)
        except sg.TrainingError as error:
            print(f"{error}\\n", end="", flush=True)
        at_step(1, lambda: rank == 1 and signal.raise_signal(signal.SIGINT))
        try:
            run()
        except KeyboardInterrupt:
            print(f"rank {rank} stopped\\n", end="", flush=True)
        try:
            run(auto_resume=True, on_step=lambda _: 1 / 0)
        except (ZeroDivisionError, sg.TrainingError) as error:
            print(f"rank {rank}: {error}\\n", end="", flush=True)
    """
    result = run_script(plain_model, tmp_path, script)
    assert "rank 0 runs with num_epochs 3 (here 4), another data, unlike rank 1" in result.stdout, (
        result.stderr
    )
    assert all(each in result.stdout for each in ("rank 0 has lost", "rank 0 stopped", "rank 1 stopped"))
    assert all(each in result.stdout for each in ("rank 0: division by zero", "rank 1: on_step raised"))
    assert last_checkpoint(tmp_path).step == 2

    options = OPTIONS | {"batch": 2 * OPTIONS["batch"], "resume_from": tmp_path / "adapter-checkpoints"}
    finetune(plain_model, RECORDS, tmp_path / "adapter.gguf", **options)
    assert_ends_as(alone, tmp_path, plain_model)

    # The same processes have trained on pairs, of which the ranks' rows held different numbers.
    options = OPTIONS | {"batch": 2 * OPTIONS["batch"], "loss": "dpo", "num_epochs": 1}
    finetune(plain_model, PAIRS, tmp_path / "one" / "adapter.gguf", **options)
    assert_ends_as(last_checkpoint(tmp_path / "one"), tmp_path / "pairs", plain_model)


@pytest.mark.heavy
def test_a_restarted_rank_does_not_use_the_keys_of_dead_ones(monkeypatch):
    distributed = importlib.import_module("torch.distributed")
    store = distributed.HashStore()
    monkeypatch.setattr(distributed, "rendezvous", lambda _: iter([(store, 0, 1)]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("WORLD_SIZE", "2")
    keys = []
    for _ in range(2):
        with ranks.joined() as group:
            assert group.any(True)
        distributed.destroy_process_group()
        keys.append(store.num_keys())
    assert keys[1] > keys[0] > 1


@pytest.mark.heavy
def test_a_stray_world_size_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sg.TrainingError, match=r"WORLD_SIZE asks for several ranks.*RANK.*torchrun"):
        finetune("never opened", RECORDS, tmp_path / "adapter.gguf")


def test_several_ranks_without_pytorch_name_the_extra(monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(sg.Error, match="the `torch` extra"):
        finetune("never opened", RECORDS, tmp_path / "adapter.gguf")


@pytest.mark.parametrize(
    ("wanted", "specs"),
    [
        (None, ["vulkan:0", "vulkan:1", "vulkan:0"]),
        ("vulkan@nvidia", ["vulkan:0@nvidia", "vulkan:1@nvidia", "vulkan:0@nvidia"]),
        ("vulkan:2", ["vulkan:2"] * 3),
        ("vulkan:2,vulkan:0", ["vulkan:2", "vulkan:0", "vulkan:2"]),
    ],
)
def test_each_rank_of_a_machine_takes_a_device(monkeypatch, wanted, specs):
    kinds = ["discrete", "discrete", "integrated"]

    def device(spec):
        name, at, limits = (spec or "vulkan").partition("@")
        index = int(name.partition(":")[2] or 0)
        return SimpleNamespace(spec=f"vulkan:{index}{at}{limits}", backend="vulkan", kind=kinds[index])

    monkeypatch.delenv("SHADEGRAD_DEVICE", raising=False)
    monkeypatch.setattr(sg, "device", device)
    monkeypatch.setattr(ranks, "backend_devices", lambda _: [device(f"vulkan:{each}") for each in range(3)])
    assert [ranks.device_for(rank, wanted).spec for rank in range(3)] == specs
