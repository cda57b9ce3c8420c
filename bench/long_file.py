"""Whisper on a ten-minute recording, beside faster-whisper's batched pipeline."""

import itertools
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from bench import servers
from bench.comparison import Comparison, Setup, Side
from bench.hearing import MODEL, RATE, Recognise, load_faster_whisper, transcribe_by_http, word_errors
from ray_omni.environment import stay_local
from tests.support import speech

_SECONDS = 600
_PAUSE_S = 0.4
_BATCH_SIZES = (4, 8, 16)


def _recording() -> tuple[np.ndarray, str]:
    """Recorded phrases, with a pause between each two, and their text."""
    phrases = speech.corpus(150, 1)["phrases"]
    chosen = []
    seconds = 0.0
    for clip in itertools.cycle(phrases):
        chosen.append(clip)
        seconds += len(clip.audio.samples) / clip.audio.sample_rate + _PAUSE_S
        if seconds >= _SECONDS:
            break
    whole = speech.one_after_another(chosen, _PAUSE_S)
    return whole.audio.samples, whole.text


def long_file(setup: Setup) -> Iterator[Comparison]:
    """Both are greedy, and are told the language. faster-whisper has the batch size that was fastest in a trial."""
    stay_local(keep_home=True)
    from faster_whisper import BatchedInferencePipeline

    samples, text = _recording()
    batched = BatchedInferencePipeline(load_faster_whisper(setup))

    def theirs(batch_size: int, samples: np.ndarray) -> str:
        segments, _ = batched.transcribe(samples, "en", beam_size=1, temperature=0, batch_size=batch_size)
        return "".join(segment.text for segment in segments)

    def measure(recognise: Recognise) -> dict[str, float]:
        # No cache knows the recording once it has this noise.
        unseen = samples + np.random.default_rng().normal(0, 1e-5, len(samples)).astype(np.float32)
        began = time.perf_counter()
        heard = recognise(unseen)
        return {"job_s": time.perf_counter() - began, "word_errors": word_errors([text], [heard])}

    theirs(1, samples[: 10 * RATE])
    trials = {size: measure(partial(theirs, size))["job_s"] for size in _BATCH_SIZES}
    print("faster-whisper: " + ", ".join(f"{seconds:.1f} s in batches of {size}" for size, seconds in trials.items()))
    best = min(trials, key=trials.__getitem__)
    baseline = Side(f"faster-whisper, batches of {best}", [measure(partial(theirs, best)) for _ in range(setup.rounds)])
    with servers.ray_omni(MODEL) as server:
        ours = [measure(partial(transcribe_by_http, server.url, language="en")) for _ in range(setup.rounds)]
    yield Comparison("Whisper on a ten-minute file", Side("ray_omni", ours), baseline)
