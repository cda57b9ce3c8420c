"""The cascade's plans: the listener hears any clips, the thinker answers, and a voice speaks."""

from collections.abc import AsyncIterable, Callable, Iterator
from dataclasses import replace

from ray_omni.engines.prompt import Prompt
from ray_omni.models.chat_family import ChatFamily
from ray_omni.models.planning import plan_reading, plan_thinking
from ray_omni.models.speaker import Speaker
from ray_omni.models.whisper.family import Whisper
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.protocol.graph import Plan
from ray_omni.pipeline.protocol.request import Audio, Message, Part, Request
from ray_omni.pipeline.protocol.transcription import Transcription


class CascadeFrontend(Frontend):
    def __init__(self, family: ChatFamily, whisper: Whisper, speaker: Speaker) -> None:
        self._chat, self._defaults, self._flow = family.chat, family.thinker_defaults(), family.settings.flow
        self._whisper, self._speaker = whisper, speaker
        info = ModelInfo(
            family.settings.model,
            frozenset({"chat", "speech", "transcription"}),
            frozenset({"audio"}),
            context=family.chat.context,
            reads_transcripts=True,
            translates=not whisper.why_no_translation,
        )
        self.info = speaker.describe(info)

    def plan_chat(self, request: Request) -> Plan:
        def think(transcripts: list[str]) -> Plan:
            heard = iter(transcripts)
            written = replace(
                request, messages=[replace(m, content=_with_transcripts(m, heard)) for m in request.messages]
            )
            prompt = Prompt(self._chat.prompt(written.messages, written))
            return plan_thinking(written, prompt, self._defaults, self._chat, self._flow, talker_reads_text=True)

        return self._listen_and_speak(request, think, is_whole=False)

    def plan_speech(self, request: Request, more: AsyncIterable[str] | None) -> Plan:
        def read(_: list[str]) -> Plan:
            return plan_reading(request, more, self._chat.split, self._flow)

        return self._listen_and_speak(request, read, is_whole=more is None)

    def plan_transcription(self, request: Transcription) -> Plan:
        return self._whisper.plan_transcription(request)

    def _listen_and_speak(self, request: Request, plan_text: Callable[[list[str]], Plan], is_whole: bool) -> Plan:
        def listen(speaking: Plan) -> Plan:
            def answer(transcripts: list[str]) -> Plan:
                return replace(plan_text(transcripts) + speaking, transcripts=transcripts)

            clips = [part for message in request.messages for part in message.parts if isinstance(part, Audio)]
            return self._whisper.plan_listening(clips, answer) if clips else answer([])

        return self._speaker.plan_voice(request, is_whole, listen)


def _with_transcripts(message: Message, heard: Iterator[str]) -> list[Part]:
    """The message's parts, each clip replaced by its transcript on a line of its own."""
    parts: list[Part] = []
    given = message.parts
    for index, part in enumerate(given):
        if index and (isinstance(part, Audio) or isinstance(given[index - 1], Audio)):
            parts.append("\n")
        parts.append(next(heard) if isinstance(part, Audio) else part)
    return parts
