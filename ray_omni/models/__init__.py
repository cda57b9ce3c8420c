"""Model families. A new one is a folder here and a line in `FAMILIES`."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, TypeVar

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.piper.voice import names_voices

# These need pydantic, and the stages must also run where it is not installed.
if TYPE_CHECKING:
    from ray_omni.models.family import Family
    from ray_omni.pipeline.settings import Settings

S = TypeVar("S", bound="Settings")

#: By `model_type` in config.json. A Piper voice has no such file, and is known by its name.
FAMILIES = {
    "qwen3_omni_moe": "ray_omni.models.qwen3_omni.family:Qwen3Omni",
    "qwen2_5_omni": "ray_omni.models.qwen2_5_omni.family:Qwen25Omni",
    "qwen3_tts": "ray_omni.models.qwen3_tts.family:Qwen3TtsFamily",
    "whisper": "ray_omni.models.whisper.family:WhisperFamily",
    "piper": "ray_omni.models.piper.family:PiperFamily",
}
#: Any other model is taken for a chat model, and put between a speech recogniser and a voice.
_CASCADE = "ray_omni.models.cascade.family:Cascade"


def open_family(settings: Settings) -> Family:
    """Reads only config.json. A key under `stages` that the model has no use for is refused."""
    checkpoint = Checkpoint(settings.model, settings.revision_of(settings.model))
    kind = "piper" if names_voices(settings.model) else checkpoint.json("config.json").get("model_type", "")
    return pkgutil.resolve_name(FAMILIES.get(kind, _CASCADE))(settings)


def pin_revisions(settings: S) -> S:
    """Settings under which every replica, whenever it starts, loads the files that the hub has now."""
    return settings.model_copy(update={"revisions": open_family(settings).commits()})
