"""Gathers a transcript from the service, and writes it in OpenAI's formats."""

import zlib
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal

from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.events import Done
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, Transcription, TranscriptSegment, given_language
from ray_omni.schemas.body import Body, Items
from ray_omni.text.subtitles import TimedWord, make_cues, write_subtitles


class TranscriptionHints(Body):
    language: str | None = None
    languages: Items[str] = ()
    prompt: str | None = None
    keywords: Items[str] = ()

    @property
    def spoken_language(self) -> str | None:
        """The language to force. With several `languages` there is none, and the model chooses among those."""
        return given_language(self.language or (self.languages[0] if len(self.languages) == 1 else None))

    @property
    def context(self) -> str:
        """Text that could have come before the speech. A model spells the words in it the same way."""
        return " ".join(filter(None, [self.prompt, ", ".join(self.keywords)]))


class Transcript:
    def __init__(self) -> None:
        self.text = ""
        self.timings: dict[str, Any] = {}
        self._segments: list[TranscriptSegment] = []
        self._languages: Counter[str] = Counter()
        #: Blanks wait for the text after them, so that the deltas join into exactly `text`.
        self._blanks = ""

    @property
    def language(self) -> str | None:
        """The language that most of the text is in."""
        return max(self._languages, key=self._languages.__getitem__, default=None)

    @property
    def segments(self) -> list[TranscriptSegment]:
        return [segment for segment in self._segments if segment.text.strip()]

    async def follow(self, service: Service, request: Transcription) -> AsyncGenerator[str, None]:
        """Transcribe, and yield each piece of text as it is added."""
        async with aclosing(service.listen(request)) as events:
            async for event in events:
                if isinstance(event, Done):
                    self.timings = event.timings
                elif isinstance(event, TranscriptDelta) and (added := self.add(event)):
                    yield added

    async def read(self, service: Service, request: Transcription) -> None:
        async for _ in self.follow(service, request):
            pass

    def verbose(self, words: bool) -> dict[str, Any]:
        found: dict[str, Any] = {"segments": [_verbose(*numbered) for numbered in enumerate(self.segments)]}
        if words:
            every = (word for segment in self.segments for word in segment.words)
            found["words"] = [{"word": word.text.strip(), "start": word.start, "end": word.end} for word in every]
        return found

    def subtitles(self, format: Literal["srt", "vtt"]) -> str:
        words = []
        for segment in self.segments:
            own = [TimedWord(word.text, word.start, word.end) for word in segment.words]
            # Some models time only their segments.
            words += own or [TimedWord(f" {segment.text}", segment.start, segment.end)]
        return write_subtitles(make_cues(words), format)

    def add(self, delta: TranscriptDelta) -> str:
        """Take more of the transcript, and return the text that this adds."""
        if delta.language:
            self._languages[delta.language] += len(delta.text)
        for segment in delta.segments:
            if self._segments and self._segments[-1].start == segment.start:
                last = self._segments.pop()
                segment = replace(segment, text=last.text + segment.text, words=last.words + segment.words)
            self._segments.append(segment)
        new = self._blanks + delta.text if self.text else delta.text.lstrip()
        added = new.rstrip()
        self.text = self.text + added
        self._blanks = new[len(added) :]
        return added


def _verbose(number: int, segment: TranscriptSegment) -> dict[str, Any]:
    data = segment.text.encode()
    return {
        "id": number,
        "seek": 0,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": [token for word in segment.words for token in word.tokens],
        "temperature": 0.0,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": len(data) / len(zlib.compress(data)),
        "no_speech_prob": segment.no_speech_prob,
    }
