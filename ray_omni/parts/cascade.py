"""The family of any listener, any thinker and any voice. One of them alone is served by the same family."""

from collections.abc import AsyncIterable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ray_omni.media.items import Audio
from ray_omni.parts.family import Family, Recipe
from ray_omni.parts.listener import Listener
from ray_omni.parts.part import ModelPart, PartConfig
from ray_omni.parts.plans.reading import plan_reading, split_evenly
from ray_omni.parts.thinker import Thinker
from ray_omni.parts.voice import Voice
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.graph import Plan
from ray_omni.pipeline.protocol.request import Message, Part, Request
from ray_omni.pipeline.protocol.transcription import Transcription
from ray_omni.pipeline.settings import Settings
from ray_omni.stages.streams import SPEECH_TEXT


class Member(NamedTuple):
    """One part of a cascade, as the registry found it."""

    kind: type[ModelPart]
    model: str
    #: The stage whose block names the model. It is None if the top-level `model` does.
    named_in: str | None = None


class Cascade(Family):
    def __init__(self, members: Sequence[Member], settings: Settings) -> None:
        """`members` are in the order listener, thinker, voice."""
        super().__init__(settings)
        self._members = members
        self.parts = [kind(PartConfig(settings, model, named_in)) for kind, model, named_in in members]
        self.listener = next((part for part in self.parts if isinstance(part, Listener)), None)
        self.thinker = next((part for part in self.parts if isinstance(part, Thinker)), None)
        self.voice = next((part for part in self.parts if isinstance(part, Voice)), None)
        self.declare(*(stage for part in self.parts for stage in part.stages()))

    def recipe(self) -> Recipe:
        return partial(Cascade, self._members)

    def frontend(self) -> Frontend:
        return CascadeFrontend(self)

    def warm_ups(self) -> list[Request | Audio]:
        requests: list[Request | Audio] = []
        if self.thinker:
            requests.append(self.thinker.warm_up(speak=self.voice is not None))
        elif self.voice:
            requests.append(self.voice.warm_up())
        if self.listener:
            requests.append(self.listener.warm_up())
        return requests

    def example(self, url: str) -> str:
        if self.thinker:
            return self.thinker.example(url, speak=self.voice is not None)
        only_part = self.voice or self.listener
        assert only_part
        return only_part.example(url)


class CascadeFrontend(Frontend):
    """The listener transcribes any clips, the thinker answers, and the voice speaks."""

    def __init__(self, family: Cascade) -> None:
        self._listener = family.listener
        self._thinker = family.thinker
        self._voice = family.voice
        self._flow = family.settings.flow
        reads_transcripts = bool(family.listener and family.thinker)
        self.info = ModelInfo(family.settings.model, reads_transcripts=reads_transcripts)
        for part in family.parts:
            self.info = part.describe(self.info)

    def plan(self, request: Request, more: AsyncIterable[str] | None = None) -> Plan:
        if self.info.is_remote and request.thinker.seed is None:
            # The other service gets the caller's own seed, and none that is drawn here.
            request = replace(request, thinker=replace(request.thinker, seed=request.seed))
        return super().plan(request, more)

    def plan_chat(self, request: Request) -> Plan:
        thinker = self._thinker
        if not thinker:
            raise self.info.refusal("chat")

        def answer(transcripts: list[str]) -> Plan:
            remaining = iter(transcripts)
            messages = [_with_transcripts(message, remaining) for message in request.messages]
            return thinker.plan_answer(replace(request, messages=messages))

        return self._listen_and_speak(request, answer, is_whole=False)

    def plan_speech(self, request: Request, more: AsyncIterable[str] | None) -> Plan:
        if not self._voice:
            raise self.info.refusal("speech")
        split = self._thinker.split if self._thinker else split_evenly

        def read(transcripts: list[str]) -> Plan:
            return plan_reading(request, more, split, self._flow)

        return self._listen_and_speak(request, read, is_whole=more is None)

    def plan_transcription(self, request: Transcription) -> Plan:
        if not self._listener:
            raise self.info.refusal("transcription")
        self.info.check_transcription_prompt(request.prompt)
        return self._listener.plan_transcription(request)

    def _listen_and_speak(self, request: Request, plan_text: Callable[[list[str]], Plan], is_whole: bool) -> Plan:
        """Chain up to three plans: preparing the voice, transcribing the clips, and then the text beside its speech."""
        clips = [part for message in request.messages for part in message.parts if isinstance(part, Audio)]

        def after_transcripts(speaking: Plan, transcripts: list[str]) -> Plan:
            def complete(plan: Plan) -> Plan:
                has_speech_text = any(stream.name == SPEECH_TEXT for stream in plan.streams)
                return replace(plan + speaking if has_speech_text else plan, transcripts=transcripts)

            return plan_text(transcripts).map_chain(complete)

        def after_voice(speaking: Plan) -> Plan:
            if clips and self._listener:
                return self._listener.plan_listening(clips, partial(after_transcripts, speaking))
            return after_transcripts(speaking, [])

        if request.speak and self._voice:
            return self._voice.plan_speaking(request, is_whole, after_voice)
        return after_voice(Plan())


def _with_transcripts(message: Message, transcripts: Iterator[str]) -> Message:
    """Replace each clip of the message by the next transcript, on a line of its own."""
    parts: list[Part] = []
    follows_clip = False
    for part in message.parts:
        is_clip = isinstance(part, Audio)
        if parts and (is_clip or follows_clip):
            parts.append("\n")
        parts.append(next(transcripts) if is_clip else part)
        follows_clip = is_clip
    return replace(message, content=parts)
