"""Fields and headers that the replies of several routes have."""

import base64
import json
from collections.abc import Sequence
from typing import Any

#: How many runs of words `X-Left-Out` lists. Proxies refuse long headers.
_HEADER_ITEMS = 10
#: How much of each run it shows.
_HEADER_CHARACTERS = 24


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def timings_header(timings: dict[str, Any]) -> dict[str, str]:
    """The timings, for a reply whose body is not JSON."""
    return {"X-Timings": json.dumps(timings, separators=(",", ":"))}


def left_out_field(left_out: Sequence[str]) -> dict[str, Any]:
    """The words that the voice could not read, for a reply or an event in JSON. It is empty if there are none."""
    return {"left_out": list(left_out)} if left_out else {}


def left_out_header(left_out: Sequence[str]) -> dict[str, str]:
    """The words that the voice could not read, for a reply whose body is sound."""
    shown = [words if len(words) <= _HEADER_CHARACTERS else f"{words[:_HEADER_CHARACTERS]}..." for words in left_out]
    if len(shown) > _HEADER_ITEMS:
        shown[_HEADER_ITEMS:] = ["..."]
    return {"X-Left-Out": json.dumps(shown, separators=(",", ":"))} if shown else {}
