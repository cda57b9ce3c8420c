"""A model's part in the ingress: it turns requests into plans."""

import secrets
from collections.abc import AsyncIterable
from dataclasses import replace

from ray_omni.common.errors import BadRequest
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.graph import Plan
from ray_omni.pipeline.protocol.request import Request, media_in
from ray_omni.pipeline.protocol.transcription import Transcription


class Frontend:
    """A subclass overrides a method for each of `info.abilities`. They may be slow, and run on several threads.

    A request that reaches them has a seed, media that the model takes, and one of its voices if it is to be spoken.
    """

    info: ModelInfo

    def plan_chat(self, request: Request) -> Plan:
        raise self.info.refusal("chat")

    def plan_speech(self, request: Request, more: AsyncIterable[str] | None) -> Plan:
        """For a request whose answer is given: its `say`, then each piece of `more`."""
        raise self.info.refusal("speech")

    def plan_transcription(self, request: Transcription) -> Plan:
        """The plan's events are each a `TranscriptDelta`."""
        raise self.info.refusal("transcription")

    def plan(self, request: Request, more: AsyncIterable[str] | None = None) -> Plan:
        """Check a request against the model, settle its seed and its voice, and plan it."""
        if request.messages and "chat" not in self.info.abilities:
            raise self.info.refusal("chat")
        if more is not None and not (request.say and isinstance(more, AsyncIterable)):
            raise BadRequest("more must be an async iterable of text, in a request that has `say`.", "more")
        for where, item in media_in(request.messages):
            if item.kind not in self.info.inputs:
                raise BadRequest(f"This model takes no {item.kind} input.", where)

        seed = secrets.randbits(63) if request.seed is None else request.seed
        voice = self.info.voice_for(request) if request.speak else None
        request = replace(request, seed=seed, voice=voice)
        return self.plan_chat(request) if request.say is None else self.plan_speech(request, more)
