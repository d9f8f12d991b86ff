"""What the benchmark checks, counts and reports. Nothing here depends on a time."""

import dataclasses
import importlib
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from shadegrad.models.sources.opening import open_model

ROOT = Path(__file__).resolve().parents[2]
NEED_LIBRARIES = {"chart", "merge_types", "onnx_graphs", "onnx_runtime", "peft_lora", "pytorch"}


@pytest.fixture(scope="module")
def b(import_tool):
    """The modules."""
    files = [path.relative_to(ROOT / "tools") for path in ROOT.glob("tools/benchmarks/**/[a-z]*.py")]
    names = {file.stem: ".".join(file.with_suffix("").parts) for file in files}
    return SimpleNamespace(
        **{stem: import_tool(name) for stem, name in names.items() if stem not in NEED_LIBRARIES}
    )


@pytest.fixture
def bench(tmp_path):
    """tools/bench in a fresh checkout, on a host that brings its own Python and has no ggml where it says."""
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "tools", checkout / "tools")
    shutil.copy(ROOT / "pyproject.toml", checkout)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "GGML_LIBDIR": str(tmp_path), "PIP_NO_INDEX": "1"}

    def run(*args):
        command = [checkout / "tools" / "bench", *args]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert sorted(each.name for each in checkout.iterdir()) == ["pyproject.toml", "tools"]
        return done.stdout

    return run


def table_of(b, *cases):
    """Each case gives seconds or a status by contender."""
    table = b.results.Table("peers", "Peers", "No case behind", least_mean=2, charted=True)
    for number, case in enumerate(cases):
        found = {
            name: b.race.Measurement(each)
            if isinstance(each, str)
            else b.race.Measurement("ok", turns=[each])
            for name, each in case.items()
        }
        table.rows.append(b.bench.speed_up(b.row_ops.Rows("add", number + 1, 8), found, b.bench.both(1)))
    return table


def test_speed_ups_are_over_the_fastest_correct_peer(b):
    table = table_of(
        b,
        {"vulkan": 1.0, "webgpu": 4.0, "ggml": 2.0, "onnxruntime": 9.0},
        {"vulkan": 1.0, "webgpu": 4.0, "ggml": 8.0, "onnxruntime": "wrong"},
    )
    assert [row.values for row in table.rows] == [{"vulkan": 2, "webgpu": 0.5}, {"vulkan": 8, "webgpu": 2}]
    assert (table.verdict("vulkan"), table.mean_verdict("vulkan")) == ("met", "met: 4.00x")
    assert (table.verdict("webgpu"), table.mean_verdict("webgpu")) == ("missed in 1 of 2", "missed: 1.00x")


@pytest.mark.parametrize(
    ("ours", "peer", "verdict", "mean"),
    [
        ("wrong", 3.0, "missed in 1 of 2", "missed"),
        ("failed", "missing", "missed in 1 of 2", "missed"),
        (1.0, "missing", "incomplete", "incomplete"),
        (1.0, "failed", "incomplete", "incomplete"),
        (1.0, "unsupported", "met", "incomplete"),
    ],
)
def test_a_case_without_a_figure_is_never_a_win(b, ours, peer, verdict, mean):
    table = table_of(b, {"vulkan": 1.0, "ggml": 3.0}, {"vulkan": ours, "ggml": peer})
    assert table.verdict("vulkan").startswith(verdict)
    assert table.mean_verdict("vulkan").startswith(mean)


def test_what_the_deadline_cuts_off_is_listed_and_leaves_the_target_open(b):
    main = importlib.import_module(f"{b.bench.__package__}.__main__")
    results, deadline = b.results.Results("a device"), b.deadline.Deadline()

    def first(_):
        deadline.check = b.deadline.Deadline(0).check
        yield b.results.Row("first", {"vulkan": 2.0}, "x", least={"vulkan": 1})

    table = b.results.Table("key", "Title", "Goal")
    section = b.sections.Section("gpu", table, {"first": first, "second": first})
    with pytest.raises(b.deadline.OutOfTimeError):
        main.run(b.bench.Bench(None, None, deadline, {}, results), [section], main.regex(""), None)
    assert table.verdict("vulkan") == "incomplete: met in 1, 1 not measured"
    assert "key: second" in b.report.as_text(results)


def test_sections_share_the_time(b):
    main = importlib.import_module(f"{b.bench.__package__}.__main__")
    ran, seconds = [], {"slow": 10, "quick": 4}
    clock = SimpleNamespace(check=lambda: None, elapsed=lambda: sum(seconds[key] for key in ran))

    def section(key, count):
        steps = {str(number): lambda _: ran.append(key) or [] for number in range(count)}
        return b.sections.Section("gpu", b.results.Table(key, key), steps)

    bench = b.bench.Bench(None, None, clock, {}, b.results.Results("a device"))
    main.run(bench, [section("slow", 2), section("quick", 4)], main.regex(""), None)
    assert ran == ["slow", "quick", "quick", "quick", "slow", "quick"]


def test_each_target_is_shown_beside_the_range_of_its_figures(b):
    table = table_of(b, {"vulkan": 2.0, "webgpu": "wrong", "ggml": 1.0}, {"vulkan": 1.0, "ggml": 3.0})
    last = b.report.as_markdown(b.results.Results("a device", tables=[table])).splitlines()[-1]
    assert last == "| peers: No case behind | **missed in 1 of 2 (0.500 to 3.00 x)** | **missed in 1 of 1** |"


def test_sampled_formulas_accept_the_whole_result_and_refuse_a_wrong_one(b, monkeypatch):
    w = b.workloads
    for workload in (
        *(b.row_ops.Rows(op, 40, 128) for op in b.row_ops.FORMULAS),
        b.row_ops.Rows("embedding", 40, 256, "q6_k"),
        w.Attention(4, 2, 40, 50, 8, window=5, sinks=True),
        w.Linear(40, 50, 256, "q4_k"),
        w.LinearId(40, 50, 32, "q4_0"),
        w.Matmul(40, 50, 8, "f16", "f16"),
        w.OutProd(40, 64, 8, "q8_0"),
    ):
        inputs = workload.inputs()
        whole = workload.expected(inputs)
        with monkeypatch.context() as patch:
            patch.setattr(b.data, "CHECKED", 1)
            expected, samples = workload.expected(inputs), [workload.sample(each) for each in whole]
        assert samples[0].size < whole[0].size / 2, workload
        for factor, status in ((1, "ok"), (1.05, "wrong"), (np.nan, "wrong")):
            call = b.session.FirstCall("", 0, True, [each * factor for each in samples], 0, 0)
            assert b.race.judge(call, expected, workload.tolerance).status == status, workload


def test_masks_are_aligned_to_the_last_key(b):
    assert b.workloads.Attention(1, 1, 2, 4, window=2).mask(1, 0).tolist() == [[0, 1, 1, 0], [0, 0, 1, 1]]
    assert b.workloads.Attention(1, 1, 2, 3, causal=True).mask(1, 0).tolist() == [[1, 1, 0], [1, 1, 1]]
    assert b.workloads.Attention(1, 1, 2, 3).mask().all()


def test_the_smallest_bandwidth_case_still_goes_through_a_gigabyte(b):
    sizes, smallest = b.cases.ModelSizes(), b.workloads.Linear(1, 4096, 4096, "q4_0")
    each = smallest.least_bytes(smallest.inputs())
    assert smallest in sizes.bandwidth
    assert each == 4096 * 4096 * 18 // 32 + 2 * 4096 * 4
    assert b.session.copies_for(sizes.distinct_bytes, each) * each >= 1 << 30


def test_checks_cover_each_op_once_and_pass_only_by_finishing(b, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    for group in b.checks.commands("vulkan:0", list("abcdefgh")).values():
        assert len(group) > 1
        assert sorted(",".join(each[each.index("-o") + 1] for each in group).split(",")) == list("abcdefgh")
    good, bad, endless = (["sh", "-c", script] for script in ("true", "echo why; exit 3", "sleep 600"))
    found = b.checks.run_all({"good": [good, good], "bad": [good, bad]}, os.environ, None)
    assert found == {"good": ("passed", []), "bad": ("failed", ["status 3", "why"])}
    assert b.checks.run_all({"endless": [endless]}, os.environ, 0) == {"endless": ("timed out", [])}


def test_a_saved_run_is_shown_again_and_nothing_is_installed(b, bench, tmp_path):
    results = b.results.Results(
        "lavapipe", tables=[table_of(b, {"vulkan": 2e-3, "webgpu": "wrong", "ggml": 1e-3})]
    )
    saved = tmp_path / "run.json"
    saved.write_text(results.to_json())
    assert b.results.Results.from_json(saved.read_text()) == results
    shown = bench("--load", saved.name, "--output", "markdown")
    assert "| add 1x8 | 2.00 | wrong | 1.00 | **missed: 0.500 x** | wrong | >= 1 x |" in shown


def test_runs_of_one_device_are_shown_as_one(b, bench, tmp_path):
    first, second = (table_of(b, {"vulkan": 1.0, "ggml": 2.0}, {"vulkan": 1.0, "ggml": 3.0}) for _ in "12")
    first.not_run, second.not_run = [first.rows.pop().name], [second.rows.pop(0).name]
    other = b.results.Table("other", "Other", not_run=["a step"])
    runs = {"a": ("A GPU", [first]), "b": ("A GPU", [other, second]), "c": ("Another", [second])}
    for name, (device, tables) in runs.items():
        (tmp_path / name).write_text(b.results.Results(device, tables=tables).to_json())
    shown = bench("--load", "a", "b")
    assert "  met (2.00 to 3.00 x)" in shown and "other: a step" in shown
    with pytest.raises(AssertionError, match="c is from another device"):
        bench("--load", "a", "c")


def test_the_groups_select_their_sections(bench):
    def keys(*names):
        return {line.partition(":")[0] for line in bench("--list", "-s", *names).splitlines()}

    assert keys("ggml") == {"ggml-matmul", "ggml-other"}
    assert keys("gpu") == {"checks", "bandwidth", "cuda", "ggml-matmul", "ggml-other", "inference", "lora"}


def test_the_random_models_have_as_many_weights_as_the_real_ones(b):
    sizes = b.cases.ModelSizes()
    counts = {(m.family, sum(map(math.prod, m.shapes.values()))) for m in sizes.generating + sizes.trained}
    assert counts == {("Llama 3 8B", 8_030_261_248), ("Qwen3 1.7B", 1_720_574_976)}


@pytest.mark.parametrize("dtype", ["q4_0", "q8_0", "q4_k", "q6_k"])
@pytest.mark.parametrize("deviation", [1, 3e-3])
def test_random_blocks_are_centred_and_as_large_as_asked(b, dtype, deviation):
    values = b.random_model.random_blocks(np.random.default_rng(0), 300, 1024, dtype, deviation)[:]
    assert values.shape == (300, 1024)
    assert values.std() == pytest.approx(deviation, rel=0.05)
    assert abs(values.mean()) < 0.02 * deviation


@pytest.mark.parametrize("index", range(4))
def test_a_random_model_is_written_whole_with_a_tokenizer(b, tmp_path, index):
    model = b.cases.ModelSizes(256).generating[index]
    b.random_gguf.write(model, tmp_path / "model.gguf")
    tensors = {each.name: each.data for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert list(tensors) == [f"{name}.weight" for name in model.shapes]
    np.testing.assert_array_equal(tensors["blk.1.ffn_down.weight"], model.matrix("ffn_down").data)
    np.testing.assert_array_equal(tensors["blk.1.attn_norm.weight"], model.norm("blk.1.attn_norm"))
    tokenizer = open_model(tmp_path / "model.gguf").load_tokenizer()
    assert tokenizer.decode([300, 301]).split() == ["w300", "w301"]
    assert not model.matrix(model.head)[sorted(tokenizer.stop_tokens)].any()


def test_the_formula_refuses_another_models_logits_and_tokens(b):
    model = b.cases.ModelSizes(256).generating[0]
    formula, tokens = b.model_formula.ModelFormula(model), model.tokens(24).tolist()
    logits = formula.logits(tokens, formula.columns)
    assert logits.std() == pytest.approx(2, rel=0.1)
    assert formula.fault_in_logits(tokens, logits[:8] * 1.01) == ""
    for change in ({"architecture": "qwen3"}, {"layers": 3}, {"rope_base": 100}):
        other = b.model_formula.ModelFormula(dataclasses.replace(model, **change))
        assert "NMSE" in formula.fault_in_logits(tokens, other.logits(tokens, formula.columns)), change
    assert "NMSE" in formula.fault_in_logits(tokens, logits * np.nan)
    text = tokens[:1]
    for _ in range(4):
        text.append(formula.logits(text, formula.columns)[-1].argmax())
    assert formula.fault_in_greedy_text(text) == ""
    assert "greedy token 5" in formula.fault_in_greedy_text([*text, tokens[1]])


def test_only_what_generation_runs_is_timed_without_gradients(b):
    w, rows = b.workloads, b.row_ops.Rows
    assert all(each.inference for each in (w.Linear(8, 8, 8), w.Attention(1, 1, 8, 8), rows("rope", 8, 8)))
    training = w.OutProd(8, 8, 8), w.AttentionBackward(1, 1, 8, 8), rows("rope_backward", 8, 8)
    assert not any(each.inference for each in training)


def test_llama_bench_counts_only_on_the_device_and_in_its_faster_way(b):
    build = {"backends": "Vulkan", "build_number": 1, "build_commit": "abc"}
    tests = [(8, 0, [4e9, 9e9, 5e9]), (0, 2, [1e9]), (8, 0, [6e9]), (0, 2, [5e8])]
    output = json.dumps([build | {"n_prompt": p, "n_gen": n, "samples_ns": ns} for p, n, ns in tests])
    log = 'Using "A GPU" with driver: "x.so"\nload_tensors: offloaded 31/31 layers to GPU'
    outcome = b.llama_bench.read(output, log, "A GPU")
    assert (outcome.prompt.seconds, outcome.generation.seconds) == (5, 0.5)
    for old, new in (("31/", "30/"), ("offloaded", "kept"), ("A GPU", "Another"), ("Vulkan", "BLAS")):
        with pytest.raises(b.worker.NoAnswerError, match="did not put every layer on A GPU"):
            b.llama_bench.read(output.replace(old, new), log.replace(old, new), "A GPU")


@pytest.mark.parametrize(
    ("losses", "peers", "status"),
    [
        ([10, 9], 10.1, "ok"),
        ([10, 9], None, "ok"),
        ([10, 9], 11, "wrong"),
        ([10, 10], 10, "wrong"),
        ([10, np.nan, 9], 10, "wrong"),
    ],
)
def test_a_training_step_counts_only_if_it_learns_from_the_peers_loss(b, losses, peers, status):
    assert b.whole_models.judge_losses(losses, peers).status == status


def test_shares_of_peft_need_both_figures(b):
    over_peft, ours = b.whole_models.over_peft, {"vulkan": 1.0, "webgpu": "failed"}
    assert over_peft(ours | {"peft": 4.0}, 100) == {"vulkan": 25, "webgpu": "failed"}
    assert (
        over_peft(ours | {"peft": "missing"}) == over_peft(ours) == {"vulkan": "no peer", "webgpu": "failed"}
    )


def test_peft_is_installed_only_for_a_run_that_needs_it(import_tool):
    runs = import_tool("bootstrap.peers").runs
    assert runs("finetune", [], software=True) and not runs("finetune", [], software=False)
    for args in (["-s", "peers", "finetune"], ["--sections=software"], ["-sfinetune"]):
        assert runs("finetune", args, software=False)
    assert not runs("finetune", ["-s", "peers"], software=True)
    assert runs("lora", [], software=False) and not runs("lora", [], software=True)
    assert runs("lora", ["-s", "gpu"], software=True) and not runs("lora", ["-s", "cuda"], software=False)


@pytest.mark.heavy
def test_the_model_sections_are_skipped_without_the_model(request, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    shown = request.getfixturevalue("bench")("-s", "generation", "finetune", "-p", "q8_0|step")
    assert shown.count("it needs the `models` extra and HuggingFaceTB/SmolLM2") == 2
    assert shown.count("not measured") == 4


@pytest.mark.heavy
def test_a_gpu_case_runs_at_a_reduced_size_without_its_peers(bench):
    options = ["--scale", "64", "--only", "vulkan", "ggml", "--output", "json"]
    (row,) = json.loads(bench("-s", "bandwidth", "-p", "geglu", *options))["tables"][0]["rows"]
    assert row["milliseconds"]["ggml"] == "missing"
    assert isinstance(row["values"]["vulkan"], float)


@pytest.mark.heavy
def test_the_gpu_runs_models_need_no_download(request, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    options = ["--scale", "256", "--only", "vulkan", "pytorch", "--output", "json"]
    shown = request.getfixturevalue("bench")("-s", "inference", "lora", "-p", "q8_0", *options)
    inference, lora = json.loads(shown)["tables"]
    rates = [row["values"]["vulkan"] for row in inference["rows"] if row["unit"] == "tokens/s"]
    assert [type(each) for each in rates] == [float, float]
    assert [type(row["values"]["vulkan"]) for row in lora["rows"]] == [float] * 3


@pytest.mark.heavy
@pytest.mark.parametrize("index", range(2))
def test_peft_gets_the_model_of_the_formula(b, index):
    torch = importlib.import_module("torch")
    peft_lora = importlib.import_module(f"{b.bench.__package__}.contenders.peft_lora")
    model = b.cases.ModelSizes(256).trained[index]
    base, tokens = peft_lora.in_transformers(model, torch.device("cpu"), torch.float32), model.tokens(24)
    logits = base(torch.from_numpy(tokens).long()[None]).logits[0].detach().numpy()
    wanted = b.model_formula.ModelFormula(model).logits(tokens, np.arange(model.vocabulary))
    np.testing.assert_allclose(logits, wanted, atol=1e-4)


@pytest.mark.heavy
def test_the_calls_for_cuda_compute_the_same_on_the_cpu(b):
    torch = importlib.import_module("torch")
    function_for = importlib.import_module(f"{b.bench.__package__}.contenders.pytorch").function_for
    sizes = b.cases.ModelSizes(256)
    for workload in (sizes.copy, *sizes.against_cuda):
        inputs = workload.inputs()
        result = function_for(workload)(*map(torch.from_numpy, inputs.values())).numpy()
        call = b.session.FirstCall("", 0, True, [workload.sample(result)], 0, 0)
        assert b.race.judge(call, workload.expected(inputs), workload.tolerance).status == "ok", workload
