"""The text of a user's file."""

import codecs
import io


def decoded(data: bytes, errors: str = "strict") -> str:
    """From UTF-8, or the marked UTF-16 of Excel and PowerShell. Every line then ends in a line feed."""
    encoding = "utf-16" if is_utf16(data) else "utf-8-sig"
    return io.TextIOWrapper(io.BytesIO(data), encoding=encoding, errors=errors).read()


def is_utf16(data: bytes) -> bool:
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def is_binary(data: bytes) -> bool:
    return b"\0" in data and "\0" in decoded(data, "replace")
