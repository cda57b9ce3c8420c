"""What the speech stages of the Qwen omni families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ray_omni.engines.prompt import Prompt
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.protocol.request import Sampling

SAMPLE_RATE = 24_000
#: The most frames that a talker makes, unless the request says otherwise.
MOST_FRAMES = 4096


@dataclass(frozen=True)
class QwenSpeech:
    """What planning a spoken answer needs to know of a family's talker and vocoder."""

    #: The first voice is the default.
    voices: Sequence[str]
    frame_samples: int
    talker_defaults: Sampling
    #: Marks in the thinker's prompt the hidden states that the talker will read. It returns the talker's prompt length.
    mark_captured: Callable[[Prompt], int]


def thinker_embeddings(checkpoint: Checkpoint, config: Any, replica: Replica) -> torch.Tensor:
    """The talker has its own copy, so that it can be sent token ids in place of their embeddings."""
    sizes = config.thinker_config.text_config
    embedding = partial(nn.Embedding, sizes.vocab_size, sizes.hidden_size)
    return replica.load(checkpoint, embedding, "thinker.model.embed_tokens.").weight
