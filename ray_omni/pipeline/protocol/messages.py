"""Everything that travels between the ingress and the stages.

A `key` names one attempt at one request, as "<id>.<attempt>". The ingress makes the id, so keys never collide,
and a message for a key that its receiver does not hold is dropped.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from ray_omni.pipeline.protocol.request import Sampling

# The streams, and what one item of each is.
TRANSCRIPTS = "transcripts"  # the text of one clip
ANSWER = "answer"  # [token, text] for each sampled token, the stop token included
SPEECH_TEXT = "words"  # [token, text] for each token that is to be spoken
PROMPT_HIDDEN_STATES = "prompt_rows"  # the thinker's hidden state at one of `Prompt.captured_positions`
ANSWER_HIDDEN_STATES = "answer_rows"  # the thinker's hidden state for one item of SPEECH_TEXT
THINKER_KV = "thinker_kv"  # a prefilled prompt: one dict of tensors, laid out as the engine likes
TALKER_KV = "talker_kv"
CODES = "codes"  # one frame: a list of codes, or a row of latents
AUDIO = "audio"  # one float32 sample


@dataclass(eq=False)
class MediaItem:
    """One clip, image or video, as its transformers processor gives it. A video's sound is its own item."""

    kind: Literal["audio", "image", "video"]
    #: Log-mel features (bins, frames), or flattened patches (patches, values).
    values: torch.Tensor
    #: Patches in time, height and width. Empty for audio.
    grid: list[int]
    #: The prompt positions that its embeddings fill. A video and its sound are interleaved.
    indices: list[int]
    #: Differs whenever the embeddings would.
    digest: bytes


@dataclass(eq=False)
class Prompt:
    token_ids: list[int]
    #: Rotary positions (3, tokens) in float32, or None for 0, 1, 2... The answer counts on from the last.
    positions: torch.Tensor | None = None
    media: list[MediaItem] = field(default_factory=list)
    #: The prompt positions whose hidden states the talker reads, ascending.
    captured_positions: list[int] = field(default_factory=list)
    #: Whether the talker also reads a hidden state for each answer token.
    captures_answer: bool = False
    #: How many positions the talker's own prompt takes.
    talker_length: int = 0


@dataclass(eq=False)
class Job:
    """One stage's part in an attempt."""

    key: str
    request_id: str
    ingress: str
    #: The addresses that each output stream goes to.
    routes: dict[str, list[str]]
    inputs: list[str]
    prompt: Prompt
    sampling: Sampling
    #: The first `Credit`.
    limits: dict[str, int] = field(default_factory=dict)
    #: Send `Progress` each time this many more input items are used.
    report_every: int = 1
    voice: str = ""
    #: Output that is settled already: the stage repeats it, and ends there if `forced_finish` is set.
    forced: list[Any] = field(default_factory=list)
    forced_finish: str | None = None
    #: Samples that the caller has been given. A vocoder may skip them.
    delivered: int = 0
    language: str | None = None


@dataclass(eq=False)
class Chunk:
    """Items of a stream, from `offset` on. The last chunk has the finish reason and the stream's total."""

    key: str
    stream: str
    offset: int
    items: Any
    finish: str | None = None
    total: int | None = None
    #: How much of each logged stream this chunk rests on, itself included. A stream's end counts as one more item.
    depends_on: dict[str, int] = field(default_factory=dict)

    @property
    def tensor_bytes(self) -> int:
        if isinstance(self.items, torch.Tensor):
            return self.items.nbytes
        return sum(t.nbytes for item in self.items if isinstance(item, dict) for t in item.values())


@dataclass
class Credit:
    """The stage may go on until one of these streams has reached its limit."""

    key: str
    limits: dict[str, int]


@dataclass
class Abort:
    key: str


@dataclass
class Progress:
    """A stage has used this many items of its input, or has received all of it."""

    key: str
    pool: str
    used: int
    has_all_input: bool


@dataclass
class Finished:
    key: str
    pool: str
    #: Wall-clock marks, and totals of seconds and bytes.
    timings: dict[str, float]


@dataclass
class Failed:
    key: str
    pool: str
    code: str
    message: str
    param: str | None = None


StageMessage = Job | Chunk | Credit | Abort | Progress | Finished | Failed
#: Messages by the address that they go to.
Outbox = dict[str, list[StageMessage]]
