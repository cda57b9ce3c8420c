"""The `args` of the Serve application. docs/configuration.md explains each key."""

from collections.abc import Mapping
from typing import Any, Literal

from ray_omni.media.limits import Limits
from ray_omni.models.smart_turn import TurnModel
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.settings import Placement, Settings, parse_section


class Config(Settings):
    ingress: Placement = Placement()
    #: What a chat request gets if it does not say.
    default_modalities: tuple[Literal["text", "audio"], ...] = ("text",)
    limits: Limits = Limits()
    #: Smart Turn, for `semantic_vad`: a hub id or an .onnx file. With None, a silence timer stands in.
    turn_model: str | None = "pipecat-ai/smart-turn-v3"

    def open_turn_model(self) -> TurnModel:
        return TurnModel(self.turn_model, self.revision_of(self.turn_model or ""))


def parse_config(args: Mapping[str, Any]) -> Config:
    """Check all of `args` but the blocks under `stages`, which are the family's to check.

    A dotted key, as a command line gives it, sets a nested one.
    """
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
    return parse_section(Config, tree)
