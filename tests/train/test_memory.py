"""Long contexts: each saving's planned memory and gradients, and which one a run picks."""

import gc
import signal
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.limits import UNLIMITED
from shadegrad.core.profiles import PROFILES
from shadegrad.models.adapters.lora import Lora, LoraWeights
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.decoder import Decoder
from shadegrad.models.layers.mlp import Mlp
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import upload_weights
from shadegrad.runtime.capture.plan import CapturedPlan
from shadegrad.runtime.device import planning_device
from shadegrad.testing.compare import nmse
from shadegrad.train import memory
from shadegrad.train.loss import Loss, Saving, stretch_length
from shadegrad.train.memory import Bytes, StepTraces, fitting, free_memory, lowered_gradients
from shadegrad.train.rows.packing import Example, pack
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps

NVIDIA, PLENTY = PROFILES["nvidia"], 1 << 50
LAYER_INPUT_MIB = 4 * 4096 / 2**20


@pytest.fixture(scope="module")
def tool(import_tool):
    return import_tool("benchmarks.long_contexts")


@pytest.fixture
def shallow(tool):
    """The loss takes the same scratch at any length, and a large vocabulary is slow to plan."""
    return tool.LLAMA_8B._replace(layers=2, vocabulary=4096)


@pytest.mark.parametrize("precision", ["fast", pytest.param("exact", marks=pytest.mark.heavy)])
def test_an_8b_model_takes_a_fifth_of_a_mib_a_token_on_a_discrete_gpu(tool, shallow, precision):
    device, host = tool.per_token(shallow, NVIDIA, precision, (8192, 32768))
    assert device <= 0.2
    # The last layer's input is needed again so soon that it may stay.
    assert shallow.layers - 1 <= host / LAYER_INPUT_MIB <= shallow.layers + 1


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_with_shared_memory_each_layer_adds_only_its_input(tool, shallow, precision):
    (two, host), (three, _) = (
        tool.per_token(shallow._replace(layers=layers), PROFILES["apple-m"], precision, (8192, 32768))
        for layers in (2, 3)
    )
    assert three - two == pytest.approx(LAYER_INPUT_MIB, rel=0.2)
    assert three + (tool.LLAMA_8B.layers - 3) * LAYER_INPUT_MIB <= 0.7
    assert not host


def test_each_copy_opens_a_barrier_group_with_work_to_hide_it(tool, shallow):
    with tool.planned_loss(shallow, NVIDIA, "fast", 8192) as (loss, _):
        commands = lowered_gradients(loss, Saving.HOST).executable.commands
    starts = [0, *(at for at, command in enumerate(commands) if command.barrier), len(commands)]
    copies = 0
    for start, stop in pairwise(starts):
        group = commands[start:stop]
        count = sum(command.label.op == "transfer" for command in group)
        assert all(
            command.label.op == "transfer" and command.groups <= NVIDIA.cores for command in group[:count]
        )
        assert sum(each.work for each in group[count:]) >= 0.9 * sum(each.work for each in group[:count])
        copies += count
    # Each of two stretches of the first layer's input goes out and comes back.
    assert copies >= 4


def test_stretches_add_no_traffic_that_grows_with_the_square(tool, shallow):
    def copied(tokens):
        with tool.planned_loss(shallow, NVIDIA, "fast", tokens) as (loss, _):
            commands = lowered_gradients(loss, Saving.STRETCHES).executable.commands
        return sum(each.label.moved for each in commands if each.label.op in ("copy", "concatenate", "fill"))

    assert 0 < copied(16384) <= 2.01 * copied(8192)


@pytest.mark.parametrize(
    ("rows", "context", "length"),
    [(1, 2, 2), (1, 4096, 4096), (1, 4100, 2080), (16, 512, 256), (1, 78000, 9760), (4096, 20, 20)],
)
def test_the_stretch_follows_from_the_settings(rows, context, length):
    assert stretch_length(rows, context) == length


@pytest.mark.heavy
def test_the_least_saving_that_fits_is_picked(tool, monkeypatch):
    monkeypatch.setattr(memory, "_FEW_LAYERS", 3)
    with tool.planned_loss(tool.Llama(1024, 4096, 8, 2, 1024, 5), NVIDIA, "fast", 8192) as (loss, _):
        evaluation = loss.trace_evaluation()
        needs = [StepTraces(each, lowered_gradients(loss, each), evaluation).needs for each in Saving]
        assert all(more.device > less.device for more, less in pairwise(needs))
        for saving, exactly in zip(Saving, needs, strict=True):
            assert next(fitting(loss, "auto", True, exactly)).saving == saving
        assert next(fitting(loss, "on", True, Bytes(PLENTY, PLENTY))).saving == Saving.LAYERS
        with pytest.raises(sg.OutOfMemoryError, match=r"at least .* of the host's \(1.0 MB free\)"):
            next(fitting(loss, "auto", True, Bytes(needs[-1].device, 10**6)))
        with pytest.raises(sg.OutOfMemoryError, match="with nothing computed again"):
            next(fitting(loss, "off", True, needs[Saving.LAYERS]))


@pytest.mark.parametrize("adapted", [[3], [0, 1, 2]])
def test_an_adapter_of_some_layers_is_not_judged_by_the_first(tool, monkeypatch, adapted):
    monkeypatch.setattr(memory, "_FEW_LAYERS", 3)
    with tool.planned_loss(tool.Llama(256, 1024, 2, 1, 256, 4), NVIDIA, "exact", 512) as (loss, _):
        pair = np.zeros((4, 1024), np.float32), np.zeros((256, 4), np.float32)
        weights = LoraWeights(8, {f"blk.{index}.ffn_down": pair for index in adapted})
        loss.decoder.adapter = Lora(weights, loss.decoder.device, trainable=True)
        exactly = StepTraces(Saving.NOTHING, lowered_gradients(loss, Saving.NOTHING), None).needs
        assert next(fitting(loss, "off", False, exactly)).needs == exactly


@pytest.mark.parametrize(
    ("wide", "saving"),
    [
        ("0010000000", Saving.NOTHING),
        pytest.param("0101010101", Saving.NOTHING, marks=pytest.mark.heavy),
        pytest.param("1111110000", Saving.NOTHING, marks=pytest.mark.heavy),
        pytest.param("0010010010", Saving.LAYERS, marks=pytest.mark.heavy),
    ],
)
def test_layers_that_differ_are_not_judged_by_the_first(tool, wide, saving):
    with tool.planned_loss(tool.Llama(256, 64, 2, 1, 256, len(wide)), NVIDIA, "exact", 512) as (loss, _):
        decoder, blocks = loss.decoder, list(loss.decoder.description.blocks)
        for index in (index for index, mark in enumerate(wide) if mark == "1"):
            blocks[index] = replace(blocks[index], feed_forward=Mlp(hidden=4096))
            for name, shape in blocks[index].feed_forward.shapes(256).items():
                decoder.weights[f"blk.{index}.{name}"] = sg.zeros(shape, device=decoder.device)
        decoder.description = replace(decoder.description, blocks=tuple(blocks))
        pair = np.zeros((4, 256), np.float32), np.zeros((256, 4), np.float32)
        weights = LoraWeights(8, {f"blk.{index}.attn_q": pair for index in range(len(wide))})
        decoder.adapter = Lora(weights, decoder.device, trainable=True)
        exactly = StepTraces(saving, lowered_gradients(loss, saving), None).needs
        assert next(fitting(loss, "on" if saving else "off", False, exactly)).needs == exactly


def test_the_ranks_of_a_machine_share_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(memory, "system_bytes", lambda: 6400)
    monkeypatch.setattr(memory, "free_bytes", lambda _, host=False: 3200 if host else 1000)
    shares = [free_memory(planning_device(NVIDIA), ranks) for ranks in (1, 2, 4)]
    assert shares == [(1000, 3200), (1000, 2400), (1000, 1200)]


def gradients(model, spec, saving, rows=1, context=192, precision="exact"):
    """Also gives the plan's executable, and the pool's peak while it was bound and run."""
    source, device, rng = open_model(model, progress=False), sg.device(spec), np.random.default_rng(0)
    start = initial_weights(source, ["all"], 4, 8, 0)
    for _, b in start.matrices.values():
        b[...] = rng.normal(0, 0.02, b.shape)
    sizes = [context // 2, context // 3] * rows
    batch = pack([Example(rng.integers(0, 300, size), np.ones(size, bool)) for size in sizes], context)[:rows]
    decoder = Decoder(source.description, upload_weights(source, device, progress=False))
    decoder.adapter = lora = Lora(start, device, trainable=True)
    lora.parameters.grad = sg.zeros(lora.parameters.shape, device=device)
    loss = Loss(decoder, Settings(context=context, batch=rows, micro_batch=rows, precision=precision), True)
    traced = lowered_gradients(loss, saving)
    loss.begin(batch)
    device.reset_peak_memory()
    before = device.memory().in_use
    CapturedPlan(traced)(*loss.inputs(batch))
    return lora.parameters.grad.numpy(), traced.executable, device.memory().peak - before


def assert_savings_agree(model, spec, savings, monkeypatch, **sizes):
    whole, *_ = gradients(model, spec, Saving.NOTHING, **sizes)
    monkeypatch.setattr("shadegrad.train.loss._STRETCH_TOKENS", 64)
    first, *others = (gradients(model, spec, saving, **sizes) for saving in savings)
    assert whole.any()
    assert nmse(first[0], whole) < 1e-10
    for values, *_ in others:
        np.testing.assert_array_equal(values, first[0])
    return [first, *others]


@pytest.mark.heavy
def test_no_saving_changes_a_bit_and_the_pool_takes_what_was_planned(plain_model, monkeypatch):
    results = assert_savings_agree(plain_model, "vulkan@nvidia", Saving, monkeypatch)
    offloads = sg.device("vulkan@nvidia").limits.offloads
    assert [bool(executable.host_memory) for _, executable, _ in results] == [False, False, False, offloads]
    for _, executable, peak in results:
        assert peak <= 1.125 * executable.memory + 4096


@pytest.mark.heavy
@pytest.mark.needs("matrices")
def test_on_tensor_cores_no_saving_changes_a_bit(plain_model, monkeypatch):
    monkeypatch.setattr("shadegrad.train.loss._STRETCH_TOKENS", 64)
    nothing, stretches, host = (
        gradients(plain_model, "vulkan@nvidia", saving, precision="fast")[0]
        for saving in (Saving.NOTHING, Saving.STRETCHES, Saving.HOST)
    )
    np.testing.assert_array_equal(host, stretches)
    assert nothing.any()
    np.testing.assert_array_equal(host, nothing)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["gemma3", "gpt_oss"])
def test_stretches_of_other_families_and_of_several_rows(tiny, name, monkeypatch):
    savings = [Saving.NOTHING, Saving.STRETCHES, Saving.HOST]
    assert_savings_agree(tiny(name, num_hidden_layers=2), "vulkan", savings, monkeypatch, rows=2, context=80)


def test_a_run_recomputes_when_memory_is_short_and_says_so(run, unbroken, monkeypatch, capfd):
    real, plans = Steps.__init__, []
    monkeypatch.setattr(
        Steps, "__init__", lambda self, *given: real(self, *given) or plans.append(self.plans)
    )
    run()
    monkeypatch.setattr(memory, "free_bytes", lambda *_, **__: plans[0].gradients.memory - 1)
    assert run(progress=True).adapter.read_bytes() == unbroken.adapter.read_bytes()
    assert [each.saving for each in plans] == [Saving.NOTHING, Saving.LAYERS]
    assert "free), with layers computed again" in capfd.readouterr().err


def test_the_plans_leave_room_to_restore_a_checkpoint(run, unbroken, at_step, monkeypatch):
    real, device, held = Steps.__init__, sg.device("vulkan"), []
    monkeypatch.setattr(
        Steps, "__init__", lambda self, *given: real(self, *given) or held.append(device.memory().in_use)
    )
    at_step(3, lambda _: signal.raise_signal(signal.SIGINT))
    gc.collect()
    with pytest.raises(KeyboardInterrupt):
        run()
    gc.collect()
    device._connection.pool.empty()
    monkeypatch.setattr(device._connection.pool, "capacity", held[0] + 1000)
    assert run(auto_resume=True).adapter.read_bytes() == unbroken.adapter.read_bytes()
    assert held[1] < held[0]


def test_a_device_with_no_known_capacity_is_not_said_to_have_exabytes(run, monkeypatch, capfd):
    monkeypatch.setattr(memory, "free_bytes", lambda *_, **__: UNLIMITED - 10**9)
    run(progress=True)
    assert "of the device's memory, with nothing computed again" in capfd.readouterr().err


def test_a_run_saves_more_if_the_driver_refuses_what_was_planned(run, unbroken, monkeypatch):
    attempts = []

    def bind(traced):
        attempts.append(traced.executable.memory)
        if len(attempts) == 1:
            raise sg.OutOfMemoryError("no room")
        return CapturedPlan(traced)

    monkeypatch.setattr(memory, "CapturedPlan", bind)
    assert run().adapter.read_bytes() == unbroken.adapter.read_bytes()
    assert attempts[1] < attempts[0]
    attempts.clear()
    with pytest.raises(sg.OutOfMemoryError, match=r"allocating that failed: no room; --recompute auto"):
        run(recompute="off")


def test_rows_that_do_not_fit_are_refused_before_any_plan_is_bound(run, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda *_, **__: 1000)
    monkeypatch.setattr(memory, "CapturedPlan", None)
    words = r"rows of 64 tokens.*context \(-c\).*needs [\d.]+ [kM]B of the device's memory \(1.0 kB free"
    with pytest.raises(sg.OutOfMemoryError, match=words):
        run()
    with pytest.raises(sg.OutOfMemoryError, match="give a smaller --micro-batch, or a shorter context"):
        run(micro_batch=2)
