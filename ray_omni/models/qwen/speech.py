"""What the speech stages of the Qwen omni families share."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.replica import Replica

SAMPLE_RATE = 24_000


def thinker_embeddings(checkpoint: Checkpoint, config: Any, replica: Replica) -> torch.Tensor:
    """The talker has its own copy, so that it can be sent token ids in place of their embeddings."""
    sizes = config.thinker_config.text_config
    embedding = partial(nn.Embedding, sizes.vocab_size, sizes.hidden_size)
    return replica.load(checkpoint, embedding, "thinker.model.embed_tokens.").weight
