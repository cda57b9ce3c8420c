"""The plans of the Qwen omni families."""

from __future__ import annotations

import math
from collections.abc import AsyncIterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ray_omni.engines.prompt import Prompt
from ray_omni.models.planning import (
    at_rate,
    plan_reading,
    plan_thinking,
    require_visible_text,
    stage_sampling,
    stage_seed,
)
from ray_omni.models.qwen.prompts import PromptWriter
from ray_omni.models.qwen.scaling import Scaling
from ray_omni.models.qwen.speech import SAMPLE_RATE
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.graph import Plan, Work
from ray_omni.pipeline.protocol.request import Audio, Message, Request, Sampling
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, Transcription, TranscriptSegment
from ray_omni.stages.pauses import split_at_pauses
from ray_omni.stages.streams import codes_delta, speech_streams, text_delta
from ray_omni.stages.talker import TalkerParams
from ray_omni.stages.vocoder import VocoderParams
from ray_omni.text.markdown import visible_text

if TYPE_CHECKING:
    from ray_omni.models.qwen.family import QwenFamily

#: A recording is transcribed in windows of up to this long, so that its length is not bound by the context.
_WINDOW_S = 300
#: The model tells no times, so a segment is a window of its own.
_SEGMENT_S = 12
#: It ends a model that loops. Indic scripts take about a token for each letter, so it is over twice a fast speaker's.
_TOKENS_PER_SECOND = 40


class QwenFrontend(Frontend):
    def __init__(self, family: QwenFamily) -> None:
        self._family, self._defaults, self._flow = family, family.thinker_defaults(), family.settings.flow
        scaling = Scaling(family.processor, family.thinker.max_image_tokens, family.thinker.max_video_tokens)
        thinker = family.config.thinker_config
        self._writer = PromptWriter(family.processor, family.chat, thinker, family.media_rules(), scaling)
        self.info = ModelInfo(
            family.settings.model,
            frozenset({"chat", "speech", "transcription"} if family.speaks else {"chat", "transcription"}),
            frozenset({"audio", "image", "video"}),
            tuple(family.voices()) if family.speaks else (),
            SAMPLE_RATE,
            family.chat.context,
        )

    def plan_chat(self, request: Request) -> Plan:
        prompt, speaking = self._prepare(request, request.messages)
        return plan_thinking(request, prompt, self._defaults, self._family.chat, self._flow) + speaking

    def plan_speech(self, request: Request, more: AsyncIterable[str] | None) -> Plan:
        if more is not None:
            raise BadRequest("This model needs the whole of a text before it can read it aloud.", "more")
        text = request.say or ""
        if request.speak:
            # This talker takes the thinker's tokens, so the Markdown must be gone before they are made.
            require_visible_text(text)
            text = visible_text(text)
        chat = self._family.chat
        prompt, speaking = self._prepare(request, request.messages or self._family.reading_messages(text))
        if prompt.captured_positions:
            given = chat.tokenize(text)
            return plan_thinking(request, prompt, self._defaults, self._family.chat, self._flow, given) + speaking
        reading = plan_reading(request, None, lambda _: chat.split(text), self._flow)
        return replace(reading + speaking, prompt_tokens=len(prompt.token_ids))

    def plan_transcription(self, request: Transcription) -> Plan:
        if request.times == "word":
            raise BadRequest("This model gives times for segments, and not for words.", "timestamp_granularities")
        rate, longest = request.audio.sample_rate, _SEGMENT_S if request.times else _WINDOW_S
        cut = split_at_pauses(at_rate(request.audio, rate), rate, longest)
        starts = accumulate((len(samples) / rate for samples in cut), initial=0.0)
        windows = [(start, Audio(samples.numpy(), rate)) for samples, start in zip(cut, starts, strict=False)]
        return self._plan_windows([window for window in windows if not window[1].is_wordless], request)

    def _plan_windows(self, windows: list[tuple[float, Audio]], request: Transcription) -> Plan:
        """The first window now, and the others after it. Each text begins with a space."""
        if not windows:
            return Plan()
        (start, audio), space = windows[0], iter(" ")

        def heard(items: Sequence[Any]) -> TranscriptDelta:
            delta = text_delta(items)
            text = next(space, "") + delta.text
            segments = [TranscriptSegment(text, start, start + audio.seconds)] if request.times else []
            return TranscriptDelta(text, delta.token_ids, segments=segments)

        sampling = Sampling(temperature=0, max_tokens=32 + math.ceil(_TOKENS_PER_SECOND * audio.seconds))
        plan = self.plan(Request([Message("user", [audio, _instruction(request)])], thinker=sampling))
        # Nobody asked for that many tokens, so a replica need not have room for them all.
        work = {"thinker": replace(plan.work["thinker"], new_tokens=None)}
        then = (lambda _: self._plan_windows(windows[1:], request)) if windows[1:] else None
        return replace(plan, work=work, streams=[replace(plan.streams[0], to_event=heard)], then=then)

    def _prepare(self, request: Request, messages: Sequence[Message]) -> tuple[Prompt, Plan]:
        """The prompt, and the talker's and the vocoder's part in the request."""
        family = self._family
        prompt = self._writer.write(family.speaking_messages(messages) if request.voice else messages, request)
        if not request.voice:
            return prompt, Plan()
        length, sampling = family.mark_captured(prompt), stage_sampling(request, "talker", family.talker_defaults)
        params = TalkerParams(replace(prompt, media=[]), length, sampling, request.voice)
        talker = Work(params, length, request.talker.max_tokens)
        vocoder = Work(VocoderParams(request.voice, stage_seed(request, "vocoder")))
        codes = {"journaled": True, "to_event": codes_delta if request.return_codes else None}
        streams = speech_streams(self._flow, SAMPLE_RATE, family.frame_samples(), **codes)
        return prompt, Plan({"talker": talker, "vocoder": vocoder}, streams)


def _instruction(request: Transcription) -> str:
    language = f" (language: {request.language})" if request.language else ""
    task = f"Translate the speech{language} into English" if request.translate else f"Transcribe the speech{language}"
    context = f"Context, which is not part of the speech: {request.prompt}\n" if request.prompt else ""
    return f"{context}{task}. Write nothing else."
