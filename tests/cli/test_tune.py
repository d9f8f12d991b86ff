"""`shadegrad tune` on ops whose options state their own time and error."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.cli import main
from shadegrad.custom import Case, Input, Kernel, Op, Reduction, Tiling, read, write
from shadegrad.runtime import tuning
from shadegrad.runtime.device import Device
from shadegrad.runtime.registry import OPS
from shadegrad.testing import tuner

REAL_TIMER = tuner.seconds_taken


class Double(Op):
    """An option is its time in microseconds and its gain, or what planning it raises."""

    def __init__(self, name, choose):
        self.name, self.choose, self.references, self.taken = name, choose, 0, []

    def plan(self, planner, x):
        self.taken.append(option := self.choose(planner))
        if isinstance(option, BaseException):
            raise option
        y = planner.new(x.shape)
        planner.add(
            Kernel(
                Path(__file__).with_name("tunable.wgsl.j2"),
                Tiling(64, {"rows": 1}),
                {"x": read(x, "rows cols"), "y": write(y, "rows cols")},
                Reduction("cols", lambda cols: cols),
                params={"gain": float(option[1])},
                flops=option[0],
            )
        )
        return y

    def reference(self, x):
        self.references += 1
        return 2 * x

    def cases(self):
        yield Case(x=Input((3, 70)))
        yield Case(x=Input((2, 9)))

    tuning_cases = cases

    def draw(self, draw):
        return Case(x=Input((3, 70)))


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "directory", lambda: tmp_path)
    monkeypatch.delenv("SHADEGRAD_TUNING")
    monkeypatch.setattr(
        tuner, "seconds_taken", lambda _, plan, __: lambda calls: calls * plan.stages[0].kernel.flops * 1e-6
    )


@pytest.fixture
def add(monkeypatch):
    def register(name, choose=None, **options):
        monkeypatch.setitem(OPS, name, Double(name, choose or (lambda p: p.choose(name, options))))
        return OPS[name]

    return register


@pytest.fixture
def command(capsys):
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


@pytest.fixture
def file():
    device = sg.device("vulkan")
    return tuning.TuningFile("vulkan", device._adapter, device.limits)


def as_a_new_process_has_it():
    device = sg.device("vulkan")
    return Device(device.spec, device._adapter, device)


def test_the_fastest_right_option_is_stored_and_then_used(add, command, file):
    op = add("one", plain=(100, 2), good=(80, 2), best=(50, 2), slow=(900, 2))
    status, out, err = command("tune -b vulkan -o one")
    assert (status, file.read(), op.references) == (0, {"one": "best"}, 1)
    assert "one: plain -> best, 50.0 us, 2.00x the speed of the default plain" in out
    assert "1 choices timed, 1 changed, 0 failed" in out
    assert "2/2" in err
    x = sg.tensor(np.ones((2, 3), np.float32), device=as_a_new_process_has_it())
    assert (op.run({"x": x}).numpy().tolist(), op.taken[-1]) == ([[2] * 3] * 2, (50, 2))
    assert "0 changed" in command("tune -b vulkan -o one")[1]


def test_wrong_and_failing_options_are_reported_and_never_stored(add, command, file):
    add("one", plain=(100, 2), wrong=(1, 2.001), broken=KeyError("tile"), close=(98, 2))
    status, out, _ = command("tune -b vulkan -o one")
    assert (status, file.read()) == (1, {})
    assert "FAIL one: wrong, on one(x=f32[3,70]): result 0 has NMSE 2.5e-07, above 1e-09" in out
    assert "FAIL one: broken" in out and "one: keeps plain" in out


def test_an_option_that_exceeds_a_limit_is_no_failure(add, command):
    add("one", plain=(100, 2), large=sg.LimitError("too large"))
    status, out, _ = command("tune -b vulkan -o one")
    assert (status, "left out one: large" in out) == (0, True)


def test_a_wrong_default_gives_way_to_the_fastest_right_option(add, command, file):
    add("one", plain=(1, 3), slower=(90, 2), slow=(80, 2))
    assert (command("tune -b vulkan -o one")[0], file.read()) == (1, {"one": "slow"})


def test_only_fast_precision_may_round(add, command, file):
    options = {"plain": (100, 2), "rounds": (50, 2.001), "wrong": (10, 2.1)}
    op = add("one", lambda planner: planner.choose(planner.precision, options))
    command("tune -b vulkan -o one")
    assert (file.read(), op.references) == ({"fast": "rounds"}, 1)


def test_a_winner_brings_its_own_choices(add, command, file):
    def choose(planner):
        if planner.choose("schedule", {"plain": False, "tiled": True}):
            return planner.choose("tile", {"small": (80, 2), "large": (40, 2)})
        return 100, 2

    add("one", choose)
    command("tune -b vulkan -o one")
    assert file.read() == {"schedule": "tiled", "tile": "large"}


@pytest.mark.parametrize("order", ["one,two", "two,one"])
def test_an_option_must_win_wherever_a_shared_key_offers_it(add, command, file, order):
    add("one", lambda planner: planner.choose("shared", {"a": (100, 2), "b": (50, 2)}))
    add("two", lambda planner: planner.choose("shared", {"c": (20, 2), "a": (100, 2), "b": (50, 2)}))
    assert (command(f"tune -b vulkan -o {order}")[0], file.read()) == (0, {})


def test_tuning_again_changes_only_the_named_ops(add, command, file):
    for name in ("one", "two"):
        add(name, plain=(100, 2), other=(50, 2))
    command("tune -b vulkan -o one,two")
    add("one", plain=(100, 2), other=(200, 2))
    assert "one: other -> plain" in command("tune -b vulkan -o one")[1]
    assert file.read() == {"two": "other"}


@pytest.mark.parametrize(("stop", "status"), [(KeyboardInterrupt(), 130), (sg.DeviceLostError("lost"), 1)])
def test_stopping_keeps_what_is_finished(add, command, file, stop, status):
    add("one", plain=(100, 2), other=(50, 2))
    add("two", plain=(100, 2), other=(50, 2), stops=stop)
    assert (command("tune -b vulkan -o one,two")[0], file.read()) == (status, {"one": "other"})
    assert list(file.path.parent.iterdir()) == [file.path]


def test_a_folder_that_cannot_be_written_is_found_first(add, command, file):
    op = add("one", plain=(100, 2), other=(50, 2))
    file.path.parent.touch()
    status, _, err = command("tune -b vulkan -o one")
    assert (status, op.taken, "SHADEGRAD_CACHE_DIR" in err) == (1, [], True)
    assert as_a_new_process_has_it()._tuning == {}


@pytest.mark.parametrize(
    ("options", "problem"),
    [("-o add", "nothing to tune"), ("--reset -o add", "leave out -o")],
)
def test_options_that_make_no_sense(command, options, problem):
    status, _, err = command(f"tune {options}")
    assert (status, problem in err) == (1, True)


@pytest.mark.parametrize("without", [(), ("timestamps",)])
def test_the_real_clocks(add, device, without):
    held = device._hold_to("test", device.limits.without(*without))
    op = add("one", plain=(1, 2), other=(1, 2))
    call = tuner._Call(op, next(op.cases()), held)
    assert 0 < REAL_TIMER(held, call.plan("exact", {}), call.inputs)(3) < 600


def test_devices_shows_the_state_and_reset_forgets(command, file, monkeypatch):
    def row(label):
        lines = command("devices")[1].splitlines()
        lines = lines[next(i for i, line in enumerate(lines) if line.startswith("vulkan:0")) :]
        return next(line for line in lines if line.startswith(f"  {label}"))[15:]

    limits = sg.device("vulkan").limits
    unit = "{} x {} x {}".format(*limits.matrix_unit) if "matrices" in limits.features else "none"
    assert row("matrix unit").startswith(unit)
    assert row("tuned").startswith("no; run `shadegrad tune")
    file.store("key", "option")
    assert row("tuned").startswith("yes; defaults replaced: 1")
    with tuning.ignored():
        assert row("tuned").startswith("ignored")
    monkeypatch.setattr(tuning, "fingerprint", lambda: "another version")
    assert "stale or damaged" in row("tuned")
    assert "removed" in command("tune -b vulkan --reset")[1]
    assert "was not tuned" in command("tune -b vulkan --reset")[1]


def test_checks_run_untuned(add, command, file, monkeypatch):
    op = add("one", plain=(100, 2), other=(50, 2))
    file.store("one", "other")
    monkeypatch.setattr("shadegrad.cli.selection.devices", lambda *_: [as_a_new_process_has_it()])
    assert command("test-ops perf -o one -p 2,9")[0] == 0
    assert set(op.taken) == {(100, 2)}
    assert as_a_new_process_has_it()._tuning == {"one": "other"}
    monkeypatch.setenv("SHADEGRAD_TUNING", "0")
    assert as_a_new_process_has_it()._tuning == {}


@pytest.mark.parametrize(
    "mangle",
    [
        lambda text: b"",
        lambda text: text[:-9].encode(),
        lambda text: b"\xff\xfe\x00" + text.encode(),
        lambda text: b"[" * 100_000,
        lambda text: b"[1]",
        lambda text: b"null",
        lambda text: b"{}",
        lambda text: text.replace("option", "edited").encode(),
        lambda text: json.dumps(json.loads(text) | {"winners": [1]}).encode(),
    ],
)
def test_a_damaged_file_is_ignored_and_then_replaced(file, mangle):
    file.store("key", "option")
    file.path.write_bytes(mangle(file.path.read_text()))
    assert as_a_new_process_has_it()._tuning == {}
    file.store("other", "option")
    assert file.read() == {"other": "option"}


def test_results_belong_to_one_backend_device_driver_and_limits(file):
    file.store("key", "option")
    adapter, limits = sg.device("vulkan")._adapter, sg.device("vulkan").limits
    for other in [
        ("webgpu", adapter, limits),
        ("vulkan", replace(adapter, name="another"), limits),
        ("vulkan", replace(adapter, driver="newer"), limits),
        ("vulkan", adapter, limits.without("vector_loads")),
        ("vulkan", adapter, replace(limits, shared_bytes=1024)),
    ]:
        assert tuning.load(*other) == {}
        tuning.TuningFile(*other).path.write_bytes(file.path.read_bytes())
        assert tuning.load(*other) == {}
    assert file.read() == {"key": "option"}


def test_another_process_finds_the_file(file, python, tmp_path):
    file.store("key", "option")
    done = python("print(sg.device('vulkan')._tuning)", SHADEGRAD_CACHE_DIR=str(tmp_path))
    assert done.stdout == "{'key': 'option'}\n"


def test_the_fingerprint_follows_templates_and_plans(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_PACKAGE", tmp_path)
    prints = []
    for name in ("ops/a.py", "shaders/templates/a.wgsl.j2", "ops/__pycache__/a.pyc"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("text")
        prints.append(tuning.fingerprint.__wrapped__())
    assert prints[0] != prints[1] == prints[2]
