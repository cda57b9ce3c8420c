"""Speech that begins during an answer. It may be a backchannel such as "Uh-huh", which should not stop the answer.

The speech is transcribed as it comes, a little at a time. It interrupts as soon as it has any word, or as soon as the
listener is too late to tell.
"""

import asyncio
import time
from typing import Literal

import regex

from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.response import Response
from ray_omni.api.transcript import Transcript
from ray_omni.media.items import Audio
from ray_omni.media.turns import Boundary, InputBuffer
from ray_omni.pipeline.control.admission import confirmation
from ray_omni.pipeline.protocol.transcription import Transcription

#: How much new speech is collected before it is transcribed, unless the speaker pauses sooner.
_STEP_S = 0.2
#: How long speech may stay untranscribed. The detector takes up to 0.15 s more, and an objection must stop the answer
#: within 0.7 s.
_PATIENCE_S = 0.5
#: No backchannel is longer than this.
_LONGEST_S = 1.2
#: The silence after which a backchannel is over.
_ENDING_S = 0.25
_HUMMING = regex.compile(r"m+h*m*|h+m+|u+h*m*|u*h+u+h*m*|a+h+a*|erm?")
#: Told that these came before, a listener writes a hum as one of them and not as the nearest word. Words stay words.
_PROMPT = "Mm-hmm. Uh-huh."
#: These are hums too, but they mean "no" or "what?".
_OBJECTING = regex.compile(r"\b(uh+|mm+)-\1\b|^huh\b|\?")

Verdict = Literal["undecided", "backchannel", "turn"]


def is_backchannel(transcript: str) -> bool:
    """Whether the transcript has only hums. "Yes" and "okay" are words, which may answer a question."""
    text = transcript.lower().strip()
    words = regex.findall(r"\w+", text)
    # An empty transcript may be of a word that was cut off.
    return bool(words) and all(map(_HUMMING.fullmatch, words)) and not _OBJECTING.search(text)


class Interjection:
    def __init__(self, connection: Connection, buffer: InputBuffer, start: Boundary, answer: Response) -> None:
        #: Where the speech began. The client is told of it only if it turns out to be a turn.
        self.start = start
        self._connection = connection
        self._buffer = buffer
        self._answer = answer
        # On a CPU, the listener would be too late if it had to share the cores with the answer's stages.
        answer.make_way(_PATIENCE_S)
        self._detected_s = start.speech_end
        #: How much of the input, in seconds, has been given to the listener.
        self._sent_s = self._detected_s
        #: The task that says whether all of that is a backchannel.
        self._hearing: asyncio.Task[bool] | None = None
        #: On the monotonic clock, when the oldest speech in that task arrived.
        self._hearing_since = 0.0
        #: The same for the speech that is in no task yet. It is None if there is none.
        self._unsent_since: float | None = time.monotonic()

    def verdict(self) -> Verdict:
        """Call it whenever more sound has come."""
        buffer = self._buffer
        now = time.monotonic()
        speech_end = buffer.end if buffer.paused_at is None else buffer.paused_at
        if speech_end > self._sent_s and self._unsent_since is None:
            self._unsent_since = now
        if speech_end - self._detected_s > _LONGEST_S:
            return "turn"
        if self._hearing and not self._hearing.done():
            return "turn" if now - self._hearing_since > _PATIENCE_S else "undecided"
        if self._hearing and not self._hearing.result():
            return "turn"
        if self._unsent_since is None:
            return "backchannel" if buffer.end - speech_end >= _ENDING_S else "undecided"

        is_due = buffer.paused_at is not None or speech_end - self._sent_s >= _STEP_S
        if is_due and (audio := buffer.read(speech_end)):
            self._answer.make_way(_PATIENCE_S)
            self._hearing = self._connection.tasks.create_task(self._is_backchannel(audio))
            self._hearing_since = self._unsent_since
            self._unsent_since = None
            self._sent_s = speech_end
        return "undecided"

    async def verdict_on_whole(self, audio: Audio) -> Verdict:
        """For speech whose turn has ended before there was a verdict."""
        self.cancel()
        try:
            async with asyncio.timeout(_PATIENCE_S):
                return "backchannel" if await asyncio.create_task(self._is_backchannel(audio)) else "turn"
        except TimeoutError:
            return "turn"

    def cancel(self) -> None:
        if self._hearing:
            self._hearing.cancel()

    async def _is_backchannel(self, audio: Audio) -> bool:
        confirmation.set(asyncio.Event())  # A request that is never confirmed leaves no log line or metric.
        transcript = Transcript()
        try:
            # A hum has no language, and a word of any other language still comes out as some English word.
            await transcript.read(self._connection.service, Transcription(audio, "en", prompt=_PROMPT))
        except Exception:
            return False  # The turn's own transcription will tell of anything that is wrong.
        return is_backchannel(transcript.text)
