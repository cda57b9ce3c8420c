"""Transcribes a recording of any length in constant memory, a part at a time."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import numpy as np
import soxr
import torch

from ray_omni.api.transcript import Transcript
from ray_omni.cli.files.backend import Backend
from ray_omni.cli.files.batch import OnProgress
from ray_omni.media.files import UNLIMITED
from ray_omni.media.items import Audio
from ray_omni.media.sound import SoundTrack
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, Transcription
from ray_omni.stages.pauses import split_at_pauses
from ray_omni.stages.recogniser import SAMPLE_RATE

#: A part is long enough to fill a listener's batch, and far within a service's limits.
PART_S = 120
#: No listener hears across the end of a part, so that is put in a long pause if there is one.
_PAUSE_S = 0.7


async def transcribe_recording(
    backend: Backend, path: Path, request_for: Callable[[Audio], Transcription], on_progress: OnProgress
) -> tuple[Transcript, float]:
    """The transcript, and the recording's length in seconds."""
    track = await asyncio.to_thread(SoundTrack, path, UNLIMITED)
    parts = _parts(await asyncio.to_thread(track.stream), track.rate)
    transcript = Transcript()
    start_s = 0.0
    while part := await asyncio.to_thread(next, parts, None):
        async with aclosing(backend.listen(request_for(part))) as events:
            async for event in events:
                if isinstance(event, TranscriptDelta):
                    transcript.add(_delayed(event, start_s))
                    if event.segments:
                        on_progress((start_s + event.segments[-1].end) / track.seconds)
        start_s += part.seconds
        on_progress(start_s / track.seconds)
    return transcript, track.seconds


def _parts(pieces: Iterator[np.ndarray], rate: int) -> Iterator[Audio]:
    """The sound at the listeners' rate, cut where nobody speaks."""
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
    held = []
    count = 0
    for piece in pieces:
        held.append(resampler.resample_chunk(piece))
        count += len(held[-1])
        if count > PART_S * SAMPLE_RATE:
            *whole, rest = split_at_pauses(torch.from_numpy(np.concatenate(held)), SAMPLE_RATE, PART_S, _PAUSE_S)
            yield from (Audio(part.numpy(), SAMPLE_RATE) for part in whole)
            held = [rest.numpy()]
            count = len(rest)
    last = np.concatenate([*held, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])
    if len(last):
        yield Audio(last, SAMPLE_RATE)


def _delayed(delta: TranscriptDelta, seconds: float) -> TranscriptDelta:
    """The delta with its times counted from the start of the recording, rather than of its part."""

    def later(time: float) -> float:
        return round(time + seconds, 2)

    segments = []
    for segment in delta.segments:
        words = [replace(word, start=later(word.start), end=later(word.end)) for word in segment.words]
        segments.append(replace(segment, start=later(segment.start), end=later(segment.end), words=words))
    return replace(delta, segments=segments)
