"""Each stage's seed and sampling settings, for one request."""

import hashlib
from dataclasses import replace

from ray_omni.pipeline.protocol.request import Request, Sampling

_NEUTRAL = Sampling(
    temperature=1.0, top_p=1.0, top_k=0, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0
)
#: It takes the likeliest token, whatever the model's own defaults are.
GREEDY = replace(_NEUTRAL, temperature=0.0, seed=0)


def stage_seed(request: Request, stage: str) -> int:
    """The stage's own seed if the request gives one. Otherwise it follows from the request's seed."""
    own_seed = getattr(request, stage).seed
    if own_seed is not None:
        return own_seed
    digest = hashlib.blake2b(f"{request.seed}/{stage}".encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def stage_sampling(request: Request, stage: str, defaults: Sampling) -> Sampling:
    """What the request asks of the stage, over the model's defaults. Only `max_tokens` may still be None."""
    sampling = getattr(request, stage).over(defaults).over(_NEUTRAL)
    return replace(sampling, seed=stage_seed(request, stage))
