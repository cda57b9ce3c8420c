"""Which deployments read each key of a stage's block, so that a change to it restarts only those."""

from collections.abc import Mapping
from typing import Any

from ray_omni.engines.settings import ThinkerSettings
from ray_omni.pipeline.protocol.graph import INGRESS

#: Besides the stage itself. A family's key that is missing here is taken to be read by all.
_OTHER_READERS: Mapping[str, Mapping[str, tuple[str, ...]]] = {
    "listener": dict.fromkeys(["model", "window"], ()),
    "thinker": {
        "generation_config": (INGRESS,),
        **dict.fromkeys(["max_image_tokens", "max_video_tokens"], (INGRESS, "talker")),
    },
    "talker": {
        "first_audio": (),
        **dict.fromkeys(["model", "voices"], (INGRESS, "encoder", "vocoder")),
        **dict.fromkeys(["voice_dir", "instructions", "language", "passage_tokens"], (INGRESS,)),
    },
    "vocoder": dict.fromkeys(["blocks_back", "blocks_ahead"], ()),
}


def keys_read_by(reader: str, stage: str, block: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a stage's block that `reader`, which is a stage or the ingress, depends on."""
    if reader == stage:
        return dict(block)
    # The keys of placement and of engines, which are all among the thinker's, are a stage's own business.
    others = {**dict.fromkeys(ThinkerSettings.model_fields, ()), **_OTHER_READERS.get(stage, {})}
    return {key: value for key, value in block.items() if key not in others or reader in others[key]}
