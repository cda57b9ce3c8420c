"""A text-to-speech model as a part of a family, and the family that is nothing else."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable
from typing import Any

from ray_omni.models.family import Family
from ray_omni.models.planning import plan_reading
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.errors import BadRequest, quoted
from ray_omni.pipeline.protocol.graph import Plan
from ray_omni.pipeline.protocol.request import Request
from ray_omni.text.scripts import Script

#: With no tokenizer, a text goes in pieces of about a token's length, so that `flow.tokens_ahead` means the same.
_PIECE_CHARACTERS = 4


class Speaker(ABC):
    @abstractmethod
    def describe(self, info: ModelInfo) -> ModelInfo:
        """`info`, with this part's voices and what can be asked of them."""

    @abstractmethod
    def commits(self) -> dict[str, str]: ...

    @abstractmethod
    def download(self) -> None: ...

    @abstractmethod
    def plan_voice(self, request: Request, is_whole: bool, then: Callable[[Plan], Plan]) -> Plan:
        """`then` is given the plan that speaks the speech text, and adds where that comes from.

        A voice that must be prepared gets a plan of its own first. `is_whole` says that the text is `request.say`.
        """


class SpeechFamily(Family, Frontend):
    """A speech server."""

    speaker: Speaker

    def frontend(self) -> Frontend:
        self.info = self.speaker.describe(ModelInfo(self.settings.model, frozenset({"speech"})))
        return self

    def commits(self) -> dict[str, str]:
        return self.speaker.commits()

    def download(self) -> None:
        self.speaker.download()

    def plan_speech(self, request: Request, more: AsyncIterable[str] | None) -> Plan:
        reading = plan_reading(request, more, _split, self.settings.flow)
        return self.speaker.plan_voice(request, more is None, lambda speaking: speaking + reading)


def plan_left_out(request: Request, is_whole: bool, script: Script) -> Plan:
    """The part of a plan that tells the caller which words the voice cannot read.

    A given text that has only such words is refused. A chat model's answer never is, since the caller did not write it.
    """

    def find(text: str) -> list[str]:
        left_out = script.left_out(text)
        if left_out and request.say is not None and not script.reads_any_of(text):
            cause = f"the voice {request.voice} cannot read {quoted(left_out[0])}, and the text has no other words"
            raise BadRequest(f"say: {cause}. Choose a voice for its language.", "say")
        return left_out

    return Plan(left_out=find(request.say or "")) if is_whole else Plan(find_left_out=find)


def _split(text: str) -> list[Any]:
    return [[None, text[at : at + _PIECE_CHARACTERS]] for at in range(0, len(text), _PIECE_CHARACTERS)]
