"""A voice is a part that turns text into sound."""

import json
from abc import abstractmethod
from collections.abc import Callable

from ray_omni.parts.part import ModelPart
from ray_omni.pipeline.protocol.graph import Plan
from ray_omni.pipeline.protocol.request import Request, Sampling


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
