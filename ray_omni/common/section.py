"""A block of the config, and the errors that name its keys."""

from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from ray_omni.common.errors import ConfigError

S = TypeVar("S", bound="Section")
#: Marks a mapping that may be given as null, as YAML reads a key with nothing under it.
NULL_IS_EMPTY = BeforeValidator(lambda value: {} if value is None else value)


class Section(BaseModel):
    """A block of the config. It refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_block(cls, value: Any) -> Any:
        """YAML reads a key with nothing under it as null."""
        return {} if value is None else value


def parse_section(kind: type[S], values: Any, key: str = "", unknown: str = "unknown key") -> S:
    """Check the block at `key`. The `ConfigError` names each key at fault, and says `unknown` of an unknown one."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            path = [key, *fault["loc"]] if key else fault["loc"]
            cause = unknown if fault["type"] == "extra_forbidden" else fault["msg"]
            faults.append(f"{'.'.join(map(str, path))}: {cause}")
        raise ConfigError("; ".join(faults)) from None
