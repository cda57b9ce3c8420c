"""A voice is a part that turns text into sound."""

import json
from abc import abstractmethod
from collections.abc import Callable

from ray_omni.common.errors import BadRequest, quoted
from ray_omni.parts.part import ModelPart
from ray_omni.pipeline.protocol.graph import Plan
from ray_omni.pipeline.protocol.request import Request, Sampling
from ray_omni.text.scripts import Script


class Voice(ModelPart):
    """Its `talker` stage reads the speech text, and one of its stages sends sound to the caller.

    Its `describe` gives the names of its voices, its sample rate, and the optional fields of a request that it honours.
    """

    @abstractmethod
    def plan_speaking(self, request: Request, is_whole: bool, then: Callable[[Plan], Plan]) -> Plan:
        """Make the plan that speaks the speech text, and return what `then` makes of it.

        `then` adds where the text comes from. It is a callback so that a voice that must be prepared, such as a clone,
        can run a plan of its own first. `is_whole` says that the text is all in `request.say`.
        """

    def warm_up(self) -> Request:
        return Request(say="Hello", speak=True, talker=Sampling(max_tokens=8))

    def example(self, url: str) -> str:
        body = json.dumps({"input": "Hello there.", **self.example_fields()})
        return f"curl {url}/v1/audio/speech -d '{body}' -o hello.mp3"

    def example_fields(self) -> dict[str, str]:
        """The fields, besides its text, that a speech request to this voice must have."""
        return {}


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

    if is_whole:
        return Plan(left_out=find(request.say or ""))
    return Plan(find_left_out=find)
