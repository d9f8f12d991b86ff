"""The shapes that are timed, and the targets that go with them."""

from dataclasses import replace

from .workloads import (
    Attention,
    AttentionBackward,
    CrossEntropyBackward,
    Geglu,
    GegluBackward,
    Linear,
    Matmul,
    OutProd,
    Softmax,
    Workload,
)

QUANTISED = ("q4_0", "q8_0")
GPT_OSS = Attention(64, 8, 512, 512, window=128, sinks=True)

AGAINST_PEERS: dict[Workload, float | None] = {
    Attention(8, 2, 512, 512, causal=True): 1.0,
    Attention(8, 2, 1, 4096): 1.0,
    GPT_OSS: None,
    replace(GPT_OSS, queries=1, keys=4096): None,
    Softmax(512, 4096): 1.0,
    Matmul(512, 512, 512): None,
    OutProd(512, 512, 512): 0.5,
    **{OutProd(512, 512, 512, dtype): None for dtype in QUANTISED},
    **{Linear(tokens, 2048, 2048, dtype): None for tokens in (1, 128) for dtype in QUANTISED},
    CrossEntropyBackward(256, 32000): 1.0,
    Geglu(512, 4096): None,
}
"""With the most that ours should take on lavapipe 26.2, as a share of the fastest correct peer's time."""

LARGE: dict[Workload, float | None] = dict.fromkeys(
    [
        Attention(32, 8, 4096, 4096, head_size=128, causal=True),
        Attention(32, 8, 1, 32768, head_size=128),
        replace(GPT_OSS, queries=4096, keys=4096),
        replace(GPT_OSS, queries=1, keys=32768),
        Softmax(8192, 8192),
        Matmul(4096, 4096, 4096),
        *(OutProd(4096, 4096, 4096, dtype) for dtype in ("f32", *QUANTISED)),
        *(Linear(tokens, 14336, 4096, dtype) for tokens in (1, 2048) for dtype in QUANTISED),
        CrossEntropyBackward(512, 128256),
        Geglu(4096, 14336),
    ]
)

TINY: list[Workload] = [
    Attention(1, 1, 8, 16, causal=True),
    Attention(1, 1, 1, 64),
    Softmax(4, 64),
    CrossEntropyBackward(4, 64),
    OutProd(8, 32, 8),
    GegluBackward(4, 64),
]
"""So small that the device keeps up with the host."""
HOST_MICROSECONDS = 60

COLD: list[Workload] = [
    Attention(8, 2, 128, 128, causal=True),
    Attention(8, 2, 1, 1024),
    AttentionBackward(2, 1, 128, 128, causal=True),
    Softmax(32, 4096),
    CrossEntropyBackward(8, 32000),
    OutProd(128, 128, 128),
    OutProd(128, 128, 128, "q4_0"),
    Linear(1, 512, 512, "q4_0"),
    GegluBackward(32, 1024),
]
"""Large enough to get the usual schedule, and small enough that running it hardly counts."""
COLD_SECONDS = 2

LINEAR_SLACK = 1.2
"""How far past proportional a growth may go and count as linear: times vary and buffers are rounded up."""

TENFOLD: dict[Workload, Workload] = {
    Attention(8, 2, 512, 512): Attention(8, 2, 512, 5120),
    Softmax(512, 4096): Softmax(512, 40960),
    CrossEntropyBackward(64, 32000): CrossEntropyBackward(640, 32000),
    OutProd(512, 512, 512): OutProd(512, 512, 5120),
    GegluBackward(512, 4096): GegluBackward(5120, 4096),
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
