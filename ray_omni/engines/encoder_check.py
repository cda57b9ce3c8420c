"""Runs a thinker's media encoders before it reports ready, so that no request meets a broken or a cold one."""

from collections.abc import Callable, Sequence

import torch

from ray_omni.common.errors import ConfigError
from ray_omni.engines.prompt import MediaItem


def check_encoders(samples: Sequence[MediaItem], encode: Callable[[MediaItem], torch.Tensor]) -> None:
    for item in samples:
        try:
            embeddings = encode(item)
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"model: its {item.kind} encoder fails here: {type(error).__name__}: {cause}") from error
        if not embeddings.isfinite().all():
            raise ConfigError(f"model: its {item.kind} encoder gives values that are not finite")
