"""Trained Whisper's subtitles, for files whose sound has pauses that no packet holds."""

import re
from pathlib import Path

import numpy as np
import pytest

from ray_omni.config import parse_config
from ray_omni.local import open_pipeline
from tests.api.harness import serving
from tests.media.movies import RATE, movie, without
from tests.support import speech
from tests.support.hearing import word_error_rate

NOTE = Path(__file__).parents[1] / "data/voice_note.amr"
NOTE_TEXT = "Please buy some milk on your way home. The meeting was moved to Friday."


async def transcribe(api, data, **fields):
    response = await api.http.post("/v1/audio/transcriptions", files={"file": data}, data=fields)
    return response.raise_for_status()


@pytest.mark.slow
@pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
async def test_words_have_the_times_at_which_a_player_says_them():
    first = speech.prompt("conf-onlyperson")
    second = speech.prompt("agent-pass")
    # The first prompt starts at 4 s and the second at 14 s. Six seconds of packets between them are lost.
    pause = np.zeros(10 * RATE - len(first.audio.samples))
    samples = np.concatenate([first.audio.samples, pause, second.audio.samples])
    video = movie("mp4", samples, sound_at=4, picture=range(18), retime=without(7.5, 13.5))
    async with open_pipeline(parse_config({"model": "openai/whisper-base"})) as service, serving(service) as api:
        subtitles = (await transcribe(api, video, response_format="vtt")).text
        options = {"response_format": "verbose_json", "timestamp_granularities": "word"}
        note = (await transcribe(api, NOTE.read_bytes(), **options)).json()

    cues = re.findall(r"00:00:(\S+) --> 00:00:(\S+)\n((?:.+\n)+)", subtitles)
    times = [(float(start), float(end)) for start, end, _ in cues]
    np.testing.assert_allclose(times, [(4, 4 + first.audio.seconds), (14, 14 + second.audio.seconds)], atol=0.3)
    assert word_error_rate(f"{first.text} {second.text}", " ".join(text for _, _, text in cues)) == 0

    assert word_error_rate(NOTE_TEXT, note["text"]) == 0
    assert note["duration"] == 10
    starts = {word["word"]: word["start"] for word in note["words"]}
    assert starts["meeting"] == pytest.approx(6.1, abs=0.3)
