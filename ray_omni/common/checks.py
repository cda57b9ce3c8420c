"""Checks of a caller's values. Each failure is a `BadRequest` that names the field."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ray_omni.common.errors import BadRequest


def require(holds: object, param: str, rule: str) -> None:
    if not holds:
        raise BadRequest(f"{param} must be {rule}.", param)


def check_number(value: Any, param: str, low: float, high: float, *, whole: bool = False) -> None:
    if value is not None:
        is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
        kind = "a whole number" if whole else "a number"
        require(is_number and low <= value <= high, param, f"{kind} from {low} to {high}")


def is_text(value: object) -> bool:
    """JSON can carry half of a surrogate pair, which no tokenizer accepts."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, kind) for item in value)


def is_json_object(value: object) -> bool:
    try:
        return isinstance(value, Mapping) and is_text(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return False
