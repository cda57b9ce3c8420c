"""The real voice agent libraries, each in a process of its own, in calls with the CPU default."""

import json
import re

import httpx
import jiwer
import numpy as np
import pytest

from tests.support.agent_calls import LIBRARIES, TURNS, clip, hold_calls
from tests.support.hearing import hear, word_error_rate

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def letters_heard(pcm):
    return letters(hear(np.frombuffer(pcm, "<i2") / 32768, 24_000))


def letters(text):
    return re.sub("[^a-z]", "", text.lower())


def assert_last_answer_sounds_like_its_text(url, folder, call, said):
    """An independent listener transcribes the last answer that played to its end."""
    heard = letters_heard(max(folder.glob(f"{call}-*.pcm")).read_bytes())
    # The model may answer in code, which no listener writes back. Such an answer must sound like a reading of it.
    is_written_back = jiwer.cer(letters(said[-1]), heard) < 0.2
    assert (
        is_written_back
        or jiwer.cer(letters_heard(clip(url, said[-1], 24_000, read_code=call == "realtime")), heard) < 0.2
    ), (said, heard)


def test_the_server_of_these_calls_speaks_the_same_each_time(launcher):
    url = f"{launcher.running().url}/v1"
    unseeded = {"input": "It is Paris.", "response_format": "pcm", "sample_rate": 24_000}
    sound = httpx.post(f"{url}/audio/speech", json=unseeded, timeout=120).raise_for_status().content
    assert sound == clip(url, "It is Paris.", 24_000)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_runs_a_tool_and_holds_three_turns_with_an_interruption(launcher, library, tmp_path):
    """Pipecat's agent is the example. The Agents SDK also reads a text aloud."""
    url = f"{launcher.running().url}/v1"
    report = hold_calls(library, url, tmp_path)
    shown = json.dumps(report)  # pytest would cut a dict short.
    assert not report["errors"], shown
    for call in "realtime", "pipeline":
        events, heard, said = (report[call][key] for key in ("events", "heard", "said"))
        assert events[:3] == ["tool", "sound", "played"], shown
        assert events[-4:] == ["sound", "interrupted", "sound", "played"], shown
        assert word_error_rate(" ".join(TURNS.values()), " ".join(heard)) < 0.15, shown
        assert_last_answer_sounds_like_its_text(url, tmp_path, call, said)
    if library == "openai_agents":
        assert_last_answer_sounds_like_its_text(url, tmp_path, "reading", report["reading"]["said"])
