"""The `args` of the Serve application. docs/configuration.md explains each key."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ValidationError

from ray_omni.media.limits import Limits
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.settings import Placement, Settings


class Config(Settings):
    ingress: Placement = Placement()
    #: What a chat request gets if it does not say.
    default_modalities: tuple[Literal["text", "audio"], ...] = ("text",)
    limits: Limits = Limits()


def parse_config(args: Mapping[str, Any]) -> Config:
    """Check `args`. A dotted key, as a command line gives it, sets a nested one."""
    tree: dict[str, Any] = {}
    for key, value in sorted(args.items(), key=lambda item: str(item[0])):
        *parents, leaf = str(key).split(".")
        branch = tree
        for parent in parents:
            child = branch.get(parent) or {}
            if not isinstance(child, Mapping):
                raise ConfigError(f"{key}: {parent} is already set to {child!r}")
            branch[parent] = dict(child)
            branch = branch[parent]
        branch[leaf] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        faults = [
            ".".join(map(str, fault["loc"]))
            + (": unknown key" if fault["type"] == "extra_forbidden" else f": {fault['msg']}")
            for fault in error.errors()
        ]
        raise ConfigError("; ".join(faults)) from None
