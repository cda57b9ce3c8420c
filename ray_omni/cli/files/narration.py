"""Reads a text aloud into a sound file, in constant memory."""

from contextlib import aclosing
from typing import BinaryIO, NamedTuple

from ray_omni.cli.files.backend import Backend
from ray_omni.cli.files.batch import OnProgress
from ray_omni.cli.options import CommandError
from ray_omni.media.files import file_encoder
from ray_omni.pipeline.protocol.events import AudioDelta, Done, WordsDelta
from ray_omni.pipeline.protocol.request import Request
from ray_omni.text.subtitles import TimedWord

#: Not every voice tells how far it has read, so progress is estimated from a usual pace.
_CHARACTERS_PER_SECOND = 15
_MOST_ESTIMATED_PROGRESS = 0.99


class Narration(NamedTuple):
    seconds: float
    #: It is empty unless the request asked for the words' times.
    words: list[TimedWord]
    #: The words that the voice could not read.
    left_out: list[str]


async def narrate(
    backend: Backend, request: Request, file: BinaryIO, format: str, speed: float, on_progress: OnProgress
) -> Narration:
    expected_s = len(request.say or "") / _CHARACTERS_PER_SECOND / speed
    encoder = None
    words: list[TimedWord] = []
    done = None
    try:
        async with aclosing(backend.stream(request)) as events:
            async for event in events:
                if isinstance(event, WordsDelta):
                    words += [
                        TimedWord(f" {word.text}", word.start_s / speed, word.end_s / speed) for word in event.words
                    ]
                elif isinstance(event, AudioDelta):
                    if request.return_word_times and not words and event.samples.any():
                        raise CommandError("this voice does not tell when its words are said, so it has no captions")
                    encoder = encoder or file_encoder(format, event.sample_rate, speed, file)
                    encoder.push(event.samples)
                    on_progress(min(encoder.seconds / expected_s, _MOST_ESTIMATED_PROGRESS))
                elif isinstance(event, Done):
                    done = event
    finally:
        # An encoder that was left open would write to the file after it is closed.
        if encoder:
            encoder.push(last=True)
    if not done:
        raise CommandError("the connection closed before the speech ended")
    if done.finish_reason != "stop":
        raise CommandError("the voice stopped before the end of the text")
    if not encoder:
        raise CommandError("the text has no words to say")
    return Narration(encoder.seconds, words, list(done.left_out))
