"""The interface through which the thinker stage drives either engine.

An engine knows nothing of stop tokens or text. It samples until the stage removes the request, which the stage
does between two steps. An engine that has launched a step ahead may still give one output for a stalled request.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.prompt import MediaItem, Prompt
from ray_omni.engines.settings import EngineSettings, ThinkerSettings
from ray_omni.loading.quantised import Scheme
from ray_omni.pipeline.protocol.request import Sampling

#: The KV cache and hidden states of every prompt position but the last, on the host, in the engine's own layout.
Prefilled = dict[str, torch.Tensor]


@dataclass(frozen=True)
class EngineSpec:
    #: A folder or a hub id.
    model: str
    dtype: torch.dtype
    device: torch.device
    #: This replica's pool: `thinker` itself, or its prefill block. `gpus` is never None here.
    pool: EngineSettings
    thinker: ThinkerSettings
    #: The hidden state that the talker reads, as an index into transformers' `hidden_states`: -1 is the last,
    #: normed one, and n is the input of layer n. None if the talker reads none.
    capture_layer: int | None
    revision: str | None = None
    #: The memory that was planned for a replica on a GPU. vLLM is sized by it.
    footprint: Footprint | None = None
    #: A small item of each kind that the model takes. The engine encodes them as it starts.
    #: With none, it takes only text.
    media_samples: Sequence[MediaItem] = ()
    #: How vLLM will hold the weights, if they are quantised.
    scheme: Scheme | None = None


@dataclass(eq=False)
class Generation:
    key: str
    prompt: Prompt
    #: No field is None but `max_tokens`. Only the temperature, top-k, top-p, penalties and seed matter here.
    sampling: Sampling
    #: The answer's first tokens. They count as output, both for penalties and for the position of each draw.
    forced: list[int] = field(default_factory=list)
    #: Compute the prompt and hand it over as `Output.prefilled`, with no token and no hidden states.
    prefill_only: bool = False
    #: What a prefill pool computed. It may be read-only. An engine lets go of it once it is loaded.
    prefilled: Prefilled | None = None
    #: Whether each of its steps comes with a mask, which depends on the token before.
    is_masked: bool = False
    #: How many of the likeliest tokens to report beside each one that is drawn. None reports nothing.
    logprobs: int | None = None
    #: Tokens that are never drawn.
    banned: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Output:
    """What one step did for one request. Each token and hidden state comes once and in order, preempted or not."""

    key: str
    token: int | None = None
    #: On the host: the next hidden states of `prompt.captured_positions`, then of the answer's positions if those are
    #: captured too. By the time a token comes, so have the hidden states of all positions before it.
    hidden_states: torch.Tensor | None = None
    prefilled: Prefilled | None = None
    #: Why the request failed, if it did. The others in its batch go on.
    error: Exception | None = None
    #: (token, log-probability) for `token`, then for the likeliest in order. The mask is applied, but no penalty.
    logprobs: list[tuple[int, float]] | None = None
    #: How many of the request's first positions this engine has always found in its prefix cache, and never computed.
    cached_tokens: int = 0


class Engine(Protocol):
    #: The most positions that one request can take, the last sampled token included.
    context: int

    def add(self, generation: Generation) -> None: ...

    def remove(self, key: str) -> None:
        """Free all that the request holds."""

    def step(self, runnable: Sequence[str], masks: Mapping[str, bytes] | None = None) -> list[Output]:
        """Advance these requests as one batch. Each that was in it has an output, or several if tokens were guessed.

        The others are stalled: they wait, and may lose their blocks. A mask has a bit for each token that its request
        may draw, lowest first, and may be shorter or longer than the model's vocabulary.
        """

    def stats(self) -> dict[str, Any]:
        """`kv_blocks_used` and `kv_blocks_total` now; `computed_tokens`, `cached_tokens` and `preemptions` so far."""

    def close(self) -> None:
        """End any process that the engine started."""
