"""Writes a random model as a GGUF file that both shadegrad and llama.cpp load."""

import math
from pathlib import Path

import gguf
import numpy as np

from .data import ggml_type
from .random_model import CONTROL_TOKENS, RandomModel

FILE_TYPES = {"q4_0": "MOSTLY_Q4_0", "q8_0": "MOSTLY_Q8_0", "q4_k": "MOSTLY_Q4_K_S"}


def write(model: RandomModel, path: Path) -> None:
    """Holds no more than one layer and one other matrix in memory."""
    writer = gguf.GGUFWriter(path, model.architecture)
    _add_hyperparameters(writer, model)
    _add_tokenizer(writer, model.vocabulary)
    shapes = model.shapes
    for name, shape in shapes.items():
        kind = ggml_type(model.type_of(name) if len(shape) == 2 else "f32")
        values, size = gguf.GGML_QUANT_SIZES[kind]
        nbytes = math.prod(shape) // values * size
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), nbytes, kind)
    layer = {part: model.matrix(part) for part in model.projections}
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, shape in shapes.items():
            if len(shape) == 1:
                writer.write_tensor_data(model.norm(name))
            else:
                writer.write_tensor_data((layer.get(name.rpartition(".")[2]) or model.matrix(name)).data)
    finally:
        writer.close()


def _add_hyperparameters(writer: gguf.GGUFWriter, model: RandomModel) -> None:
    writer.add_name(f"Random weights in the shape of {model.family}")
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[model.dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(model.layers)
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.hidden)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_dimension_count(model.head_size)
    writer.add_rope_freq_base(model.rope_base)
    writer.add_layer_norm_rms_eps(model.eps)


def _add_tokenizer(writer: gguf.GGUFWriter, vocabulary: int) -> None:
    """SentencePiece, which needs no merges: control tokens at their default ids, bytes and made-up words."""
    kinds = gguf.TokenType
    tokens = dict(zip(CONTROL_TOKENS, (kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL), strict=True))
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"\u2581w{token}": kinds.NORMAL for token in range(len(tokens), vocabulary)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * vocabulary)
