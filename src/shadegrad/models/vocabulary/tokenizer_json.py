"""Reads tokenizer.json, and brings what each version of `tokenizers` writes into one spelling."""

from pathlib import Path

from shadegrad.core.errors import ModelError
from shadegrad.models.formats.disk import read_json
from shadegrad.models.vocabulary import backend
from shadegrad.models.vocabulary.backend import Json, steps


def read(path: Path) -> Json:
    """In format 1.0, with merges as pairs and the defaults of Metaspace and ByteLevel spelled out."""
    saved = read_json(path)
    if saved.get("version") == "2.0":
        _from_format_2(saved, path)
    model = saved["model"]
    if "merges" in model:
        model["type"] = "BPE"
        model["merges"] = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    for step in steps(saved.get("pre_tokenizer")) + steps(saved.get("decoder")):
        if step["type"] == "Metaspace":
            step.setdefault("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")
            step.setdefault("split", True)
        elif step["type"] == "ByteLevel":
            step.setdefault("use_regex", True)
    return saved


def first_token(saved: Json) -> int | None:
    """The token that the post-processor puts before every text."""
    for step in reversed(steps(saved.get("post_processor"))):
        match step:
            case {"single": [{"SpecialToken": {"id": name}}, *_]}:
                return int(step["special_tokens"][name]["ids"][0])
            case {"single": [{"ids": [token, *_]}, *_]} | {"cls": [_, token]}:
                return int(token)
    return None


def _from_format_2(saved: Json, path: Path) -> None:
    """That format has the byte alphabet in the model, and spaces in a stage of their own."""
    cutting = steps(saved.get("pre_tokenizer"))
    for step in steps(saved.get("normalizer")) + cutting:
        pattern: Json = step.get("pattern", {})
        if isinstance(pattern.get("Regex"), dict):
            pattern["Regex"] = pattern["Regex"]["pattern"]
        if step["type"] == "Split":
            step.update({"behavior": "Isolated", "invert": False} | step)
    match saved.get("piece_normalizer"):
        case {"type": "Metaspace", "whitespace_match": "only_space", "replacement": mark, "prepend": scheme}:
            cutting.insert(0, backend.metaspace(mark, scheme))
        case None:
            pass
        case other:
            raise ModelError(f"{path}: the piece normalizer {other} is not supported")
    if saved["model"].pop("byte_level", False):
        cutting.append(backend.byte_level())
    saved["pre_tokenizer"] = backend.pre_tokenizers(cutting) if cutting else None
