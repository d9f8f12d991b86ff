"""The steps that time one op, or weigh its memory."""

import tempfile
from collections.abc import Iterator

from .. import cases, timing
from ..bench import MIB, Bench, both, pick, ratios, speed_up
from ..race import race
from ..results import BACKENDS, Row, Values
from ..worker import Worker
from ..workloads import Attention, AttentionBackward, Chain, Workload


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
