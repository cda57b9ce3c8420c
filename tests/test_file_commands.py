"""`ray-omni transcribe` and `ray-omni speak`, in process and against a server."""

import asyncio
import codecs
import io
import json
import re
import sys
import tracemalloc
from contextlib import asynccontextmanager

import numpy as np
import pytest

from ray_omni import Audio, AudioDelta, Done, OmniError, SpokenWord, WordsDelta, cli
from ray_omni.cli import speak, transcribe
from ray_omni.cli.files import recording
from ray_omni.cli.files.over_http import HttpBackend
from ray_omni.common.errors import Overloaded
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, Transcription, TranscriptSegment, Word
from tests.api.harness import Scripted, eventually, serving
from tests.media.files import audio_file, tone, video_file
from tests.support.hearing import word_error_rate

RATE = 8_000


class Echo:
    """It hears a word at the start of each tone, and says a second of tone for each word."""

    def __init__(self):
        self.requests = []

    async def listen(self, request):
        loud = np.abs(request.audio.samples[: len(request.audio.samples) // 1600 * 1600]).reshape(-1, 1600).max(1) > 0.2
        starts = np.flatnonzero(loud & ~np.r_[False, loud[:-1]]) / 10
        words = [Word(" Beep.", start, start + 0.5, [1]) for start in starts]
        segments = [TranscriptSegment(word.text, word.start, word.end, [word]) for word in words]
        yield TranscriptDelta("".join(word.text for word in words), [], "en", segments)

    async def stream(self, request):
        self.requests.append(request)
        for number, word in enumerate(request.say.split()):
            if word == "crash":
                raise OmniError("The talker is gone.")
            if request.return_word_times:
                yield WordsDelta([SpokenWord(word, number, number + 1)])
            yield AudioDelta(tone(1, RATE), RATE)
        yield Done("stop", 0, 0, {})


@pytest.fixture
def echo(monkeypatch, tmp_path):
    backend = Echo()

    @asynccontextmanager
    async def open_backend(options, ability):
        yield backend

    for command in speak, transcribe:
        monkeypatch.setattr(command, "open_backend", open_backend)
    monkeypatch.chdir(tmp_path)
    return backend


def fails(*arguments):
    with pytest.raises(SystemExit) as exit:
        cli.main(arguments)
    assert exit.value.code
    return str(exit.value.code)


def beeps(seconds, rate=RATE):
    """One every five seconds, from the first second on."""
    return np.tile(np.r_[np.zeros(rate), tone(0.5, rate), np.zeros(7 * rate // 2)], seconds // 5).astype(np.float32)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_each_format_is_chosen_by_option_or_by_name(echo, tmp_path, capsys):
    frames = [np.zeros((16, 16, 3), np.uint8)] * 2
    (tmp_path / "talk.mp4").write_bytes(video_file(frames, [0, 9.9], sound=beeps(10, 16_000)))
    cli.main(["transcribe", "talk.mp4"])
    assert capsys.readouterr().out == "Beep. Beep.\n"
    cli.main(["transcribe", "talk.mp4", "--format", "vtt"])
    assert capsys.readouterr().out.startswith("WEBVTT\n\n00:00:01.000 --> 00:00:02.000\nBeep.\n")
    cli.main(["transcribe", "talk.mp4", "--out", "Talk.JSON"])
    assert [word["start"] for word in json.loads((tmp_path / "Talk.JSON").read_text())["words"]] == [1, 6]
    assert "give --format" in fails("transcribe", "talk.mp4", "--out", "talk.sub")
    assert "is for srt" in fails("transcribe", "talk.mp4", "--out", "talk.srt", "--format", "vtt")


def test_a_long_recording_keeps_its_times_and_is_never_held_whole(echo, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "PART_S", 20)
    (tmp_path / "long.flac").write_bytes(audio_file(beeps(900), RATE, "flac"))
    tracemalloc.start()
    cli.main(["transcribe", "long.flac", "--out", "long.json"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    starts = [word["start"] for word in json.loads((tmp_path / "long.json").read_text())["words"]]
    np.testing.assert_allclose(starts, np.arange(1, 900, 5), atol=0.11)
    assert peak < 900 * RATE * 4 / 3


def test_a_batch_goes_on_past_bad_files_and_destroys_nothing(echo, tmp_path, capsys):
    for name in "a.wav", "a.flac", "kept.wav", "z.wav":
        (tmp_path / name).write_bytes(audio_file(beeps(5), RATE))
    (tmp_path / "bad\x1b.wav").write_text("not sound")
    (tmp_path / "kept.srt").write_text("Edited.")
    given = ["a.wav", "bad\x1b.wav", "absent.wav", "a.flac", "kept.wav", "z.wav"]
    assert "4 of the 6" in fails("transcribe", *given, "--format", "srt")
    errors = capsys.readouterr().err
    assert "bad\\x1b.wav: The data is not audio" in errors and "absent.wav: No such file" in errors
    assert "a.srt has just been written" in errors and "kept.srt exists" in errors
    assert set(names(tmp_path)) - set(given) == {"a.srt", "kept.srt", "z.srt"}
    assert (tmp_path / "kept.srt").read_text() == "Edited."

    cli.main(["transcribe", "kept.wav", "z.wav", "--format", "srt", "--force"])
    cli.main(["transcribe", "kept.wav", "z.wav", "--out", "new/"])
    assert "Beep." in (tmp_path / "kept.srt").read_text() and names(tmp_path / "new") == ["kept.txt", "z.txt"]
    assert "name a folder" in fails("transcribe", "a.wav", "z.wav", "--out", "both.txt")
    (tmp_path / "link.txt").symlink_to("a.wav")
    fails("transcribe", "a.wav", "--out", "link.txt", "--force")
    assert "is an input" in capsys.readouterr().err and Audio.load("a.wav").seconds == 5


@pytest.mark.parametrize("name", ["out.wav", "out.flac", "out.mp3", "out.opus"])
def test_a_text_becomes_a_whole_file_with_captions_at_its_speed(echo, tmp_path, name):
    cli.main(["speak", "One", "two three four.", "--out", name, "--captions", "srt", "--speed", "2"])
    assert Audio.load(name).seconds == pytest.approx(2, abs=0.1)
    assert (tmp_path / "out.srt").read_text() == "1\n00:00:00,000 --> 00:00:02,000\nOne two three four.\n\n"


def test_a_text_is_read_however_it_was_saved_or_refused_with_the_cause(echo, tmp_path, capsys, monkeypatch):
    text = "Café time."
    files = {"bom.txt": codecs.BOM_UTF8 + text.encode(), "wide.txt": text.encode("utf-16")}
    files |= {"latin.txt": text.encode("cp1252"), "bare.txt": b"H\0i\0", "empty.md": b" \n"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert "4 of the 6" in fails("speak", *files, "mistyped.md")
    errors = capsys.readouterr().err
    assert re.findall(r"(\w+\.txt): it is not UTF-8", errors) == ["latin.txt", "bare.txt"]
    assert "empty.md: it has no text" in errors and "mistyped.md: No such file" in errors

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"\x1b[32m{text}\x1b[0m".encode())))
    cli.main(["speak"])
    assert [request.say for request in echo.requests] == [text] * 3
    assert [name for name in names(tmp_path) if name not in files] == ["bom.mp3", "speech.mp3", "wide.mp3"]


def test_a_reading_that_fails_midway_leaves_the_old_file(echo, tmp_path, capsys):
    (tmp_path / "out.mp3").write_text("Old.")
    fails("speak", "One two crash four.", "--out", "out.mp3", "--captions", "vtt")
    assert "The talker is gone" in capsys.readouterr().err
    assert names(tmp_path) == ["out.mp3"] and (tmp_path / "out.mp3").read_text() == "Old."


async def test_a_server_gives_the_words_with_their_spacing_and_is_asked_again_when_busy():
    words = [Word(" 東", 0, 0.5, [1]), Word("京", 0.5, 1, []), Word(" a", 1, 1.5, [])]
    delta = TranscriptDelta(" 東京 a", [], "ja", [TranscriptSegment(" 東京 a", 0, 1.5, words)])
    service = Scripted()
    service.heard = lambda request: [delta]
    service.before_hearing = Overloaded("Busy.")
    async with serving(service) as api, HttpBackend(api.url) as backend:
        hearing = asyncio.ensure_future(
            anext(backend.listen(Transcription(Audio(beeps(5), RATE), times="segment", languages=["ja", "en"])))
        )
        await eventually(lambda: service.transcribed)
        service.before_hearing = None
        assert await hearing == delta
    assert [request.languages for request in service.transcribed] == [("ja", "en")] * 2


@pytest.mark.slow
def test_a_file_with_windows_line_ends_is_narrated_and_written_down_again_in_process(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = "# Rivers\n\nThe river is very long,\nand it runs to the sea.\n"
    (tmp_path / "plain.md").write_text(text)
    (tmp_path / "windows.md").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    cli.main(["speak", "plain.md", "windows.md", "--captions", "vtt", "--model", "en_US-john-medium"])
    assert (tmp_path / "plain.mp3").read_bytes() == (tmp_path / "windows.mp3").read_bytes()
    assert "and it runs to the sea." in (tmp_path / "plain.vtt").read_text()
    cli.main(["transcribe", "plain.mp3", "--language", "en,es"])
    assert word_error_rate(text, capsys.readouterr().out) < 0.2
