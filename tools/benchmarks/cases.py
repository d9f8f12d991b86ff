"""The shapes that are timed, and the targets that go with them."""

from dataclasses import dataclass, replace

from .random_model import RandomModel
from .row_ops import FORMULAS, Rows
from .workloads import Attention, AttentionBackward, Chain, Linear, LinearId, Matmul, OutProd, Workload

GPT_OSS = Attention(64, 8, 512, 512, window=128, sinks=True)

PEERS: list[Workload] = [
    Attention(8, 2, 512, 512, causal=True),
    Attention(8, 2, 1, 4096),
    Rows("softmax", 512, 4096),
    Matmul(512, 512, 512),
    OutProd(512, 512, 512),
    *(Linear(tokens, 2048, 2048, dtype) for tokens in (1, 128) for dtype in ("q4_0", "q8_0")),
    Rows("cross_entropy_backward", 256, 32000),
]
"""The cases over which the targets for lavapipe 26.2 are set."""
MEAN_SPEED_UP = 2.0

FURTHER: list[Workload] = [
    GPT_OSS,
    replace(GPT_OSS, queries=1, keys=4096),
    *(OutProd(512, 512, 512, dtype) for dtype in ("q4_0", "q8_0")),
    Rows("geglu", 512, 4096),
]

TINY: list[Workload] = [
    Attention(1, 1, 8, 16, causal=True),
    Attention(1, 1, 1, 64),
    Rows("softmax", 4, 64),
    Rows("cross_entropy_backward", 4, 64),
    OutProd(8, 32, 8),
    Rows("geglu_backward", 4, 64),
]
"""So small that the device keeps up with the host."""
EAGER_MICROSECONDS = 30

REPLAYED = Chain(512)
REPLAY_MICROSECONDS = {"vulkan": 1, "webgpu": 15}

COLD: list[Workload] = [
    Attention(8, 2, 128, 128, causal=True),
    Attention(8, 2, 1, 1024),
    AttentionBackward(2, 1, 128, 128, causal=True),
    Rows("softmax", 32, 4096),
    Rows("cross_entropy_backward", 8, 32000),
    OutProd(128, 128, 128),
    OutProd(128, 128, 128, "q4_0"),
    Linear(1, 512, 512, "q4_0"),
    Rows("geglu_backward", 32, 1024),
]
"""Large enough to get the usual schedule, and small enough that running it hardly counts."""
COLD_SECONDS = 2

LINEAR_SLACK = 1.2
"""How far past proportional a growth may go and count as linear: times vary and buffers are rounded up."""

TENFOLD: dict[Workload, Workload] = {
    Attention(8, 2, 512, 512): Attention(8, 2, 512, 5120),
    Rows("softmax", 512, 4096): Rows("softmax", 512, 40960),
    Rows("cross_entropy_backward", 64, 32000): Rows("cross_entropy_backward", 640, 32000),
    OutProd(512, 512, 512): OutProd(512, 512, 5120),
    Rows("geglu_backward", 512, 4096): Rows("geglu_backward", 5120, 4096),
}

MASKED_TOKENS = 2048
MASKS = {
    "causal": ({"causal": True}, 0.65),
    "window 128": ({"window": 128}, 0.2),
    "window 128 as a tensor": ({"window": 128, "mask_tensor": True}, 0.3),
}
"""Options, and the most that they should take as a share of the unmasked time."""
BACKWARD_OVER_FORWARD = 4.5
BACKWARD_MEMORY_TOKENS = (2048, 16384)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_TYPES = ("q8_0", "q4_0")
PROMPT_TOKENS, GENERATED_TOKENS = 128, 16
OVER_LLAMA_BENCH = {"prompt": 1.5, "generation": 1}
WEIGHTS_SLACK = 1.2

LORA_RANK, LORA_ALPHA, LEARNING_RATE = 8, 16, 2e-4
TRAINED_TOKENS = (128, 512, 2048)
"""A step is timed at the first."""
STEP_OVER_PEFT, PERCENT_OF_PEFT = 5, 60
LOSS_TOLERANCE = 0.02
"""Our base is quantised, and PEFT's is not."""
DPO_OVER_PLAIN = 1.75

BATCH, BATCH_OVER_ONE = 8, 2.5
BATCH_PROMPT_TOKENS, BATCH_GENERATED_TOKENS = 32, 32

QUANTISED = ("q4_0", "q8_0", "q4_k", "q6_k")
BANDWIDTH_PERCENT = 85
CUDA_PERCENT = 50
GPU_OVER_LLAMA_BENCH = 1.1
SAME_WEIGHTS_LOSS_TOLERANCE = 0.003
"""PEFT has the dequantised weights of our file, so only rounding parts the two."""

LLAMA_3_8B = RandomModel(
    "Llama 3 8B",
    "llama",
    layers=32,
    width=4096,
    hidden=14336,
    heads=32,
    kv_heads=8,
    vocabulary=128256,
    context=8192,
    rope_base=5e5,
    eps=1e-5,
    tied=False,
)
QWEN3_1_7B = RandomModel(
    "Qwen3 1.7B",
    "qwen3",
    layers=28,
    width=2048,
    hidden=6144,
    heads=16,
    kv_heads=8,
    vocabulary=151936,
    context=40960,
    rope_base=1e6,
    eps=1e-6,
    tied=True,
)


@dataclass(frozen=True)
class ModelSizes:
    """The cases for a real GPU. A `scale` above 1 divides their sizes, so that any device can run them."""

    scale: int = 1

    @property
    def distinct_bytes(self) -> int:
        return (1 << 30) // self.scale**3 or 1

    @property
    def copy(self) -> Workload:
        return self._rows("copy")

    @property
    def bandwidth(self) -> list[Workload]:
        return [
            self._rows("softmax"),
            self._rows("cross_entropy", 512, 128256),
            self._rows("cross_entropy_backward", 512, 128256),
            self._rows("geglu", 512, 14336),
            *(self._linear(1, m, dtype) for dtype in QUANTISED for m in (4096, 14336)),
            *(self._rows(op) for op in ("rms_norm", "rope", "swiglu", "add")),
        ]

    @property
    def against_cuda(self) -> list[Workload]:
        square = self._width(4096)
        return [
            *(replace(shape, activation="f16") for shape in self._attention()),
            Matmul(square, square, square, "f16", "f16"),
            *(replace(shape, activation="f16") for shape in self._linears("f16")),
        ]

    @property
    def matmuls_against_ggml(self) -> list[Workload]:
        """The most telling first, here and below, since the deadline takes from the end."""
        square, tokens = self._width(4096), self._tokens
        return [
            *self._linears("f16", *QUANTISED),
            Matmul(square, square, square),
            *(LinearId(tokens(n), square, square, dtype) for n in (1, 512) for dtype in ("q4_0", "q4_k")),
        ]

    @property
    def others_against_ggml(self) -> list[Workload]:
        special = {
            "geglu": self._rows("geglu", 512, 14336),
            "add_id": self._rows("add_id", 512, 4096),
            "embedding": self._rows("embedding", dtype="f16"),
            "argmax": self._rows("argmax", 8, 128256),
            "top_k": self._rows("top_k", 4096, 256),
        }
        # ggml's Vulkan backend has neither.
        ops = [op for op in FORMULAS if not op.startswith("cross_entropy") and op != "geglu_backward"]
        rows = [special.get(op, self._rows(op)) for op in ops]
        return [
            *self._attention(),
            replace(self._attention()[0], window=128, sinks=True),
            *(self._rows(op, 1) for op in ("rms_norm", "rope", "swiglu", "add")),
            self._rows("embedding", dtype="q4_0"),
            *rows,
        ]

    @property
    def generating(self) -> list[RandomModel]:
        pairs = ((LLAMA_3_8B, "q4_0"), (QWEN3_1_7B, "q4_0"), (LLAMA_3_8B, "q4_k"), (QWEN3_1_7B, "q8_0"))
        return [self._model(model, dtype) for model, dtype in pairs]

    @property
    def trained(self) -> list[RandomModel]:
        return [self._model(QWEN3_1_7B, "q8_0"), self._model(LLAMA_3_8B, "q4_0")]

    @property
    def prompt_and_generated(self) -> tuple[int, int]:
        """llama-bench's defaults, which published figures use."""
        return self._tokens(512), max(128 // self.scale, 4)

    @property
    def trained_tokens(self) -> int:
        return self._tokens(1024)

    def _model(self, model: RandomModel, dtype: str) -> RandomModel:
        """Heads keep their size and their grouping."""
        kv_heads = max(model.kv_heads // self.scale, 1)
        return replace(
            model,
            dtype=dtype,
            layers=max(model.layers // self.scale, 2),
            width=self._width(model.width),
            hidden=self._width(model.hidden),
            heads=model.heads // model.kv_heads * kv_heads,
            kv_heads=kv_heads,
            vocabulary=max(model.vocabulary // self.scale, 512),
        )

    def _width(self, size: int) -> int:
        """Whole blocks of any type."""
        return -(-size // self.scale // 256) * 256

    def _tokens(self, count: int) -> int:
        return max(count // self.scale, min(count, 16))

    def _rows(self, op: str, tokens: int = 4096, columns: int = 4096, dtype: str = "f32") -> Rows:
        return Rows(op, self._tokens(tokens), self._width(columns), dtype)

    def _linear(self, tokens: int, m: int, dtype: str) -> Linear:
        return Linear(self._tokens(tokens), self._width(m), self._width(4096), dtype)

    def _linears(self, *dtypes: str) -> list[Linear]:
        return [
            self._linear(n, m, dtype) for n in (1, 512, 8, 4096) for dtype in dtypes for m in (4096, 14336)
        ]

    def _attention(self) -> list[Attention]:
        kv_heads = max(8 // self.scale, 1)
        lengths = ((4096, 4096), (512, 512), (16384, 16384), (1, 16384), (8, 16384))
        return [
            Attention(
                4 * kv_heads, kv_heads, self._tokens(queries), self._tokens(keys), size, queries == keys
            )
            for queries, keys in lengths
            for size in (64, 128)
        ]
