"""Reads JSON into typed objects, with errors that name the field at fault."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ray_omni.common.decoding import decode_text
from ray_omni.common.errors import BadRequest, TooLarge, Unsupported

#: Millions of tiny values fit in a body, and checking them would hold up the event loop for minutes.
_MAX_COMMAS = 250_000

T = TypeVar("T")
B = TypeVar("B", bound="Body")
#: A JSON array. Checking stops at its first fault.
Items = Annotated[tuple[T, ...], Field(max_length=10_000, fail_fast=True)]
#: A voice is given by its name, or as an object whose `id` is its name.
VoiceName = Annotated[
    str,
    BeforeValidator(
        lambda value: value.get("id") if isinstance(value, dict) else value,
        json_schema_input_type=str | dict[Literal["id"], str],
    ),
]


class Body(BaseModel):
    """A JSON object. Null is the same as absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    #: Fields that would change the answer and are not honoured, so they are refused.
    #: Each has the values, besides empty ones, that would change nothing and so are let through.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            raise ValueError("Input should be an object")
        for name, harmless in cls.unsupported.items():
            if given.get(name) not in (None, "", [], {}, *harmless):
                raise pydantic_core.PydanticCustomError("unsupported", "is not supported", {"field": name})
        kept = {}
        for name, value in given.items():
            is_null = value is None and name in cls.model_fields
            if not is_null and name not in cls.unsupported:
                kept[name] = value
        return kept


def load_json(data: bytes) -> Any:
    """Unlike `json.loads`, this refuses NaN, half of a surrogate pair and very deep nesting."""
    if data.count(b",") > _MAX_COMMAS:
        raise TooLarge(f"The body has too many values: over {_MAX_COMMAS:,} commas.")
    try:
        return pydantic_core.from_json(decode_text(data), allow_inf_nan=False)
    except UnicodeError:
        raise BadRequest("The body is not valid UTF-8.") from None
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None


def parse(kind: type[B], value: Any, root: str = "") -> B:
    """Raises a `BadRequest` for the first fault. `root` is where `value` lies in the request."""
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
    path = root + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
    if fault["type"] == "unsupported":
        param = f"{path}.{fault['ctx']['field']}".lstrip(".")
        raise Unsupported(f"{param} is not supported with this value. Leave it out.", param)
    param = path.lstrip(".")
    # pydantic calls an array a tuple, since that is the field's type.
    cause = fault["msg"].removeprefix("Value error, ").replace("tuple", "list").replace("Tuple", "List")
    raise BadRequest(f"{param or 'The body'}: {cause}.", param or None)
