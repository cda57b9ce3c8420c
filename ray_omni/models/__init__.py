"""Model families. A new one is a folder here and a line in `_FAMILIES`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Family

# Settings need pydantic, and the stages must also run where it is not installed.
if TYPE_CHECKING:
    from ray_omni.pipeline.settings import Settings

#: By `model_type` in config.json. Any other model is taken as a chat model, and given ears and a voice.
_FAMILIES = {
    "qwen3_omni_moe": "qwen3_omni",
    "qwen2_5_omni": "qwen2_5_omni",
}
_DEFAULT_FAMILY = "cascade"


def family_class(checkpoint: Checkpoint) -> type[Family]:
    folder = _FAMILIES.get(checkpoint.json("config.json").get("model_type", ""), _DEFAULT_FAMILY)
    return import_module(f"{__name__}.{folder}").FAMILY


def open_family(settings: Settings) -> Family:
    checkpoint = Checkpoint(settings.model)
    return family_class(checkpoint)(checkpoint, settings)
