"""Turns the bytes of a file or a request body into text."""

import webencodings


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or the encoding that a byte order mark names. Raises `UnicodeError` for anything else."""
    text, _ = webencodings.decode(data, "utf-8", errors="strict")
    return text
