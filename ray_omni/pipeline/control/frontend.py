"""What the ingress needs to know about a model."""

from collections.abc import Sequence
from typing import Protocol

from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.protocol.messages import Prompt
from ray_omni.pipeline.protocol.request import Audio, Message, Sampling


class Frontend(Protocol):
    """Its methods may be slow, and are called from several threads."""

    info: ModelInfo
    #: The stages, in pipeline order.
    stages: tuple[str, ...]
    #: The length of speech in one frame of the talker's output.
    frame_seconds: float
    #: Whether the talker samples codes, which the ingress must log. If not, its output follows from the seed.
    samples_codes: bool
    #: The sampling defaults of the thinker and the talker.
    defaults: dict[str, Sampling]

    def prompt(self, messages: Sequence[Message], speak: bool) -> Prompt:
        """The thinker's prompt. If there is a listener, transcripts have taken the place of audio."""

    def clips(self, clips: Sequence[Audio]) -> Prompt:
        """The listener's input."""

    def tokenize(self, text: str) -> list[int]: ...

    def reading_messages(self, text: str) -> list[Message]:
        """A conversation to which `text` is the natural answer."""
