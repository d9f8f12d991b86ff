"""The table's cases, in the shapes of an 8B model: the name of a function in both workers, and arguments."""

from shadegrad.core.dtypes import QUANTIZED

WIDTH, TOKENS, VOCABULARY = 4096, 512, 32000
QUERY_HEADS, KEY_HEADS, PROMPT, CONTEXT = 32, 8, 2048, 4096

CASES: dict[str, tuple[str, tuple[str | int, ...]]] = {
    **{
        f"linear-{dtype}-{tokens}": ("linear", (dtype, tokens))
        for dtype in ("q4_0", "q8_0", "q4_k", "q6_k", "f16")
        for tokens in (1, 8, TOKENS)
    },
    **{f"linear-{each}-{n}": ("linear", (str(each), n)) for each in QUANTIZED for n in (1, TOKENS)},
    **{f"out_prod-{each}": ("out_prod", (str(each),)) for each in QUANTIZED},
    **{f"prefill-{head}": ("prefill", (head,)) for head in (64, 128, 256)},
    **{f"decode-{head}": ("decode", (head,)) for head in (64, 128)},
    **{f"backward-{head}": ("backward", (head,)) for head in (64, 128, 256)},
    **{name: (name, ()) for name in ("softmax", "rms_norm", "cross_entropy_backward", "geglu_backward")},
    "linear_cross_entropy": ("linear_cross_entropy", ()),
}
