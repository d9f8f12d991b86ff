"""The benchmark as a list of sections. To add one, write its step in steps/ and list it in `sections`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from . import cases
from .bench import Bench, Case, both
from .random_model import RandomModel
from .results import Row, Table
from .steps import against_itself, checks, plans, random_models, single_ops, whole_models
from .workloads import Workload

Step = Callable[[Bench], Iterable[Row]]


class Section(NamedTuple):
    default_on: str
    """The kind of device on which it runs unasked: "software", "gpu", or "" for neither."""
    table: Table
    steps: dict[str, Step]

    @property
    def names(self) -> list[str]:
        """Its key and its groups, any of which selects it."""
        return [self.default_on, self.table.key.partition("-")[0], self.table.key]


def sections(sizes: cases.ModelSizes) -> list[Section]:
    def each(
        step: Callable[..., Iterable[Row]], workloads: Iterable[Workload | RandomModel], **options: Any
    ) -> dict:
        return {workload.name: partial(step, workload, **options) for workload in workloads}

    def section(default_on: str, key: str, title: str, goal: str, steps: dict, **options: Any) -> Section:
        return Section(default_on, Table(key, title, goal, **options), steps)

    return [
        section(
            "software",
            "peers",
            "Speed-up over the fastest correct peer",
            "No case behind",
            each(single_ops.against_peers, cases.PEERS, least=both(1)),
            least_mean=cases.MEAN_SPEED_UP,
            charted=True,
        ),
        section(
            "software",
            "further",
            "Speed-up in further cases",
            "",
            each(single_ops.against_peers, cases.FURTHER, least={}),
            charted=True,
        ),
        section(
            "software",
            "replay",
            "Host cost of a replay, per dispatch",
            "Under {vulkan} us a dispatch on Vulkan, {webgpu} us on WebGPU".format(
                **cases.REPLAY_MICROSECONDS
            ),
            each(single_ops.replay_cost, [cases.REPLAYED]),
        ),
        section(
            "software",
            "eager",
            "Host cost of an eager cached call",
            f"Under {cases.EAGER_MICROSECONDS} us a call",
            each(single_ops.eager_cost, cases.TINY),
        ),
        section(
            "software",
            "cold",
            "First call with empty shader caches",
            f"Under {cases.COLD_SECONDS} s",
            each(single_ops.cold_compile, cases.COLD),
        ),
        section(
            "software",
            "scaling",
            "Ten times the size, over the usual size",
            "Time and memory grow linearly",
            each(single_ops.scaling, cases.TENFOLD),
        ),
        section(
            "software",
            "masks",
            f"Attention at {cases.MASKED_TOKENS} x {cases.MASKED_TOKENS}",
            "Hidden keys cost little",
            {"attention": single_ops.masks},
        ),
        section(
            "software",
            "memory",
            "Memory of the causal attention backward beyond its inputs and results, one head of 64",
            "It grows linearly",
            {"attention_backward": single_ops.backward_memory},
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
            "batch",
            f"Generation of {cases.BATCH} texts at once with {cases.MODEL}",
            f"At least {cases.BATCH_OVER_ONE}x the tokens a second of one",
            {
                dtype: partial(against_itself.batch_over_one, Case(dtype.upper()), dtype=dtype)
                for dtype in cases.MODEL_TYPES
            },
        ),
        section(
            "software",
            "dpo",
            f"A DPO step with rank {cases.LORA_RANK} on all modules of {cases.MODEL} as Q8_0",
            f"At most {cases.DPO_OVER_PLAIN}x a plain step on the same tokens",
            {"step": partial(against_itself.dpo_over_plain, Case("step"))},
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
        section(
            "software",
            "counts",
            "Counts from plans under a GPU's profile",
            "Few dispatches and barriers, little traffic and little memory",
            {"layers": plans.layer_counts, "long contexts": plans.memory_per_token},
        ),
        section(
            "gpu", "checks", "The checks", "test-ops and fuzz pass", {"test-ops and fuzz": checks.run_checks}
        ),
        section(
            "gpu",
            "bandwidth",
            "Share of the copy bandwidth",
            f"At least {cases.BANDWIDTH_PERCENT}% of the copy bandwidth",
            each(single_ops.bandwidth, [sizes.copy, *sizes.bandwidth]),
        ),
        section(
            "gpu",
            "cuda",
            "Share of the speed of PyTorch on CUDA, all in f16",
            f"At least {cases.CUDA_PERCENT}% of PyTorch on CUDA",
            each(single_ops.against_cuda, sizes.against_cuda),
        ),
        section(
            "gpu",
            "ggml-matmul",
            "Speed-up of matmuls over ggml's Vulkan backend at model sizes",
            "No matmul behind ggml",
            each(single_ops.against_ggml, sizes.matmuls_against_ggml),
            charted=True,
        ),
        section(
            "gpu",
            "ggml-other",
            "Speed-up of the other ops over ggml's Vulkan backend at model sizes",
            "No other op behind ggml",
            each(single_ops.against_ggml, sizes.others_against_ggml),
            charted=True,
        ),
        section(
            "gpu",
            "inference",
            "Prefill and generation with random weights, beside llama-bench on Vulkan",
            f"Prefill and generation {cases.GPU_OVER_LLAMA_BENCH}x llama-bench",
            each(random_models.generation, sizes.generating),
        ),
        section(
            "gpu",
            "lora",
            f"LoRA of rank {cases.LORA_RANK} on all modules of a random base, beside PEFT in bf16 on CUDA",
            "",
            each(random_models.training_step, sizes.trained),
        ),
    ]
