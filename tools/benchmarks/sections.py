"""The benchmark as a list of sections. To add one, write its step and give it a line in `sections`."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from . import cases, checks, timing, whole_models
from .bench import MIB, Bench, Case, both, pick, ratios, speed_up
from .race import race
from .results import BACKENDS, Row, Table, Values
from .worker import UNTUNED, NoAnswerError, Worker
from .workloads import Attention, AttentionBackward, Chain, Workload

Step = Callable[[Bench], Iterable[Row]]


class Section(NamedTuple):
    default_on: str
    """The kind of device on which it runs unasked: "software", "gpu", or "" for neither."""
    table: Table
    steps: dict[str, Step]


def sections(sizes: cases.ModelSizes) -> list[Section]:
    def each(step: Callable[..., Iterable[Row]], workloads: Iterable[Workload], **options: Any) -> dict:
        return {workload.name: partial(step, workload, **options) for workload in workloads}

    def section(default_on: str, key: str, title: str, goal: str, steps: dict, **options: Any) -> Section:
        return Section(default_on, Table(key, title, goal, **options), steps)

    return [
        section(
            "software",
            "peers",
            "Speed-up over the fastest correct peer",
            "No case behind",
            each(against_peers, cases.PEERS, least=both(1)),
            least_mean=cases.MEAN_SPEED_UP,
            charted=True,
        ),
        section(
            "software",
            "further",
            "Speed-up in further cases",
            "",
            each(against_peers, cases.FURTHER, least={}),
            charted=True,
        ),
        section(
            "software",
            "replay",
            "Host cost of a replay, per dispatch",
            "Under {vulkan} us a dispatch on Vulkan, {webgpu} us on WebGPU".format(
                **cases.REPLAY_MICROSECONDS
            ),
            each(replay_cost, [cases.REPLAYED]),
        ),
        section(
            "software",
            "eager",
            "Host cost of an eager cached call",
            f"Under {cases.EAGER_MICROSECONDS} us a call",
            each(eager_cost, cases.TINY),
        ),
        section(
            "software",
            "cold",
            "First call with empty shader caches",
            f"Under {cases.COLD_SECONDS} s",
            each(cold_compile, cases.COLD),
        ),
        section(
            "software",
            "scaling",
            "Ten times the size, over the usual size",
            "Time and memory grow linearly",
            each(scaling, cases.TENFOLD),
        ),
        section(
            "software",
            "masks",
            f"Attention at {cases.MASKED_TOKENS} x {cases.MASKED_TOKENS}",
            "Hidden keys cost little",
            {"attention": masks},
        ),
        section(
            "software",
            "memory",
            "Memory of the causal attention backward beyond its inputs and results, one head of 64",
            "It grows linearly",
            {"attention_backward": backward_memory},
        ),
        section(
            "software",
            "generation",
            f"Generation with {cases.MODEL}, beside llama-bench on Vulkan",
            "Prompt {prompt}x and generation {generation}x llama-bench, in little memory".format(
                **cases.OVER_LLAMA_BENCH
            ),
            {
                dtype: partial(whole_models.generation, Case(dtype.upper()), dtype=dtype)
                for dtype in cases.MODEL_TYPES
            },
        ),
        section(
            "software",
            "finetune",
            f"LoRA of rank {cases.LORA_RANK} on all modules of {cases.MODEL} as Q8_0, beside PEFT on the CPU",
            f"At most {cases.STEP_OVER_PEFT}x PEFT's time and {cases.PERCENT_OF_PEFT}% of its memory, "
            "which grows linearly",
            {
                name: partial(step, Case(name))
                for name, step in (
                    ("step", whole_models.training_step),
                    ("growth", whole_models.training_memory),
                )
            },
        ),
        section("gpu", "checks", "The checks", "test-ops and fuzz pass", {"test-ops and fuzz": run_checks}),
        section(
            "gpu",
            "bandwidth",
            "Share of the copy bandwidth",
            f"At least {cases.BANDWIDTH_PERCENT}% of the copy bandwidth",
            each(bandwidth, [sizes.copy, *sizes.bandwidth]),
        ),
        section(
            "gpu",
            "cuda",
            "Share of the speed of PyTorch on CUDA, all in f16",
            f"At least {cases.CUDA_PERCENT}% of PyTorch on CUDA",
            each(against_cuda, sizes.against_cuda),
        ),
        section(
            "gpu",
            "ggml",
            "Speed-up over ggml's Vulkan backend at model sizes",
            "No op behind ggml",
            each(against_ggml, sizes.against_ggml),
            charted=True,
        ),
    ]


def against_peers(workload: Workload, bench: Bench, least: dict[str, float]) -> Iterator[Row]:
    yield speed_up(workload, bench.race(workload, timing.LATENCY, [*BACKENDS, "ggml", "onnxruntime"]), least)


def replay_cost(chain: Chain, bench: Bench) -> Iterator[Row]:
    found = bench.race(chain, timing.REPLAY_COST)
    yield Row(chain.name, pick(found, scale=1e6 / chain.length), "us", most=cases.REPLAY_MICROSECONDS)


def eager_cost(workload: Workload, bench: Bench) -> Iterator[Row]:
    found = bench.race(workload, timing.EAGER_COST)
    yield Row(workload.name, pick(found, scale=1e6), "us", most=both(cases.EAGER_MICROSECONDS))


def cold_compile(workload: Workload, bench: Bench) -> Iterator[Row]:
    found = {}
    for backend in bench.backends:
        with tempfile.TemporaryDirectory() as empty:
            no_caches = {
                "SHADEGRAD_CACHE_DIR": empty,
                "MESA_SHADER_CACHE_DISABLE": "true",
                "__GL_SHADER_DISK_CACHE": "0",
            }
            with Worker(backend, bench.device, bench.deadline, no_caches) as worker:
                found |= bench.noted(workload, race([worker], workload, None))
    yield Row(workload.name, pick(found, "first_call_seconds"), "s", most=both(cases.COLD_SECONDS))


def scaling(usual: Workload, bench: Bench) -> Iterator[Row]:
    tenfold = cases.TENFOLD[usual]
    small, large = (bench.race(size, timing.LATENCY, with_memory=True) for size in (usual, tenfold))
    for label, quantity in (("time", "seconds"), ("peak memory", "peak_bytes")):
        growth = ratios(pick(large, quantity), pick(small, quantity))
        yield Row(f"{tenfold.name}: {label}", growth, "x", most=both(10 * cases.LINEAR_SLACK))


def masks(bench: Bench) -> Iterator[Row]:
    # With few heads a real GPU is mostly idle, and skipping tiles saves it no time.
    heads = 2 if bench.device.kind == "software" else 32

    def seconds(kind: type[Attention | AttentionBackward], **options: bool | int) -> Values:
        workload = kind(heads, heads, cases.MASKED_TOKENS, cases.MASKED_TOKENS, **options)
        return pick(bench.race(workload, timing.LATENCY))

    unmasked = {}
    for direction, kind in (("forward", Attention), ("backward", AttentionBackward)):
        unmasked[direction] = seconds(kind)
        for label, (options, target) in cases.MASKS.items():
            shares = ratios(seconds(kind, **options), unmasked[direction])
            yield Row(f"{direction}, {label}, over unmasked", shares, "x", most=both(target))
    cost = ratios(unmasked["backward"], unmasked["forward"])
    yield Row("backward over forward, unmasked", cost, "x", most=both(cases.BACKWARD_OVER_FORWARD))


def backward_memory(bench: Bench) -> Iterator[Row]:
    extra = {}
    for tokens in cases.BACKWARD_MEMORY_TOKENS:
        found = bench.race(AttentionBackward(1, 1, tokens, tokens, causal=True), None, with_memory=True)
        extra[tokens] = pick(found, "extra_bytes", 1 / MIB)
        yield Row(f"{tokens} tokens", extra[tokens], "MiB")
    short, long = cases.BACKWARD_MEMORY_TOKENS
    growth = ratios(extra[long], extra[short])
    yield Row(f"{long} over {short}", growth, "x", most=both(long / short * cases.LINEAR_SLACK))


def run_checks(bench: Bench) -> Iterator[Row]:
    groups, outcomes = {}, {}
    for backend in bench.backends:
        try:
            spec, ops = bench.workers[backend].ask("call", "spec_and_ops")
        except NoAnswerError as error:
            outcomes |= {(check, backend): ("failed", [error.note]) for check in ("test-ops", "fuzz")}
        else:
            commands = checks.commands(spec, ops[:: bench.sizes.scale])
            groups |= {(check, backend): group for check, group in commands.items()}
    env = os.environ | bench.device.only_its_driver | UNTUNED
    outcomes |= checks.run_all(groups, env, bench.deadline.patience(share=0.4))
    for (check, backend), (_, said) in outcomes.items():
        bench.results.failures += [f"{backend}, {check}: {line}" for line in said]
    for check in ("test-ops", "fuzz"):
        yield Row(check, {backend: outcomes[check, backend][0] for backend in bench.backends})


def bandwidth(workload: Workload, bench: Bench) -> Iterator[Row]:
    """Against the fastest copy of any contender, so that a slow copy of ours does not flatter the rest."""
    copy = bench.sizes.copy
    copies = bench.replay(copy, [*BACKENDS, "ggml", "pytorch"])
    rates = {name: each.moved_bytes / each.seconds for name, each in copies.items() if each.seconds}
    fastest = max(rates, key=rates.__getitem__, default=None)
    found = copies if workload == copy else bench.replay(workload, [*BACKENDS, "ggml"])
    ours = {name: found[name] for name in bench.backends}
    at_full_rate = pick(ours, "moved_bytes", 100 / rates[fastest]) if rates else dict.fromkeys(ours, "failed")
    row = Row(workload.name, ratios(at_full_rate, pick(ours)), "%", milliseconds=pick(found, scale=1e3))
    if workload != copy:
        row.least = both(cases.BANDWIDTH_PERCENT)
    elif rates:
        row.notes = [f"100% is {rates[fastest] / 1e9:.4g} GB/s, read and written: the copy of {fastest}"]
    yield row


def against_cuda(workload: Workload, bench: Bench) -> Iterator[Row]:
    yield speed_up(
        workload, bench.replay(workload, ["vulkan", "pytorch"]), {"vulkan": cases.CUDA_PERCENT}, "%"
    )


def against_ggml(workload: Workload, bench: Bench) -> Iterator[Row]:
    yield speed_up(workload, bench.replay(workload, [*BACKENDS, "ggml"]), both(1))
