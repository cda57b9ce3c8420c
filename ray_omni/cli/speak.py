"""Read a text, some files or standard input aloud, into sound files."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ray_omni.cli.files.backend import Backend, add_backend, open_backend
from ray_omni.cli.files.batch import InputBatch, OnProgress, printable, run_to_end
from ray_omni.cli.files.outputs import OutputFiles
from ray_omni.cli.options import CommandError, say
from ray_omni.common.blame import renaming
from ray_omni.common.decoding import decode_text
from ray_omni.pipeline.protocol.request import Request

_DEFAULT_MODEL = "rhasspy/piper-voices"
#: A word such as this is a file's name even if there is no such file, so a mistyped one is not read aloud.
_FILE_NAME = re.compile(r"(?i)(?:\S+|\.{0,2}/.*)\.(?:txt|md|markdown|html?|rst|docx?|pdf)")
#: The output of another program may have these.
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
#: What messages call a text that has no file. Its sound is named as if the text were in `_UNNAMED`.
_STANDARD_INPUT = "standard input"
_GIVEN_TEXT = "the text"
_UNNAMED = Path("speech")
_MOST_LISTED = 10


class _Targets(NamedTuple):
    sound: Path
    captions: Path | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="*", metavar="TEXT|FILE", help="plain text or Markdown (default: standard input)"
    )
    parser.add_argument(
        "--out", metavar="FILE|FOLDER/", help="where to write (default: beside each file, or speech.mp3)"
    )
    parser.add_argument(
        "--format", choices=["mp3", "wav", "flac", "opus", "aac"], help="(default: by the name in --out, or else mp3)"
    )
    parser.add_argument("--captions", choices=["srt", "vtt"], help="also write subtitles, beside the sound")
    parser.add_argument("--force", action="store_true", help="replace the outputs of an earlier run")
    parser.add_argument("--voice")
    parser.add_argument("--speed", type=float, default=1, help="from 0.25 to 4")
    parser.add_argument("--language")
    parser.add_argument("--instructions", help="how to speak, for a voice that can follow that")
    parser.add_argument("--read-code", action="store_true", help="read blocks of code, rather than skip them")
    parser.add_argument("--seed", type=int, default=0)
    add_backend(parser, _DEFAULT_MODEL)


def run(options: argparse.Namespace) -> None:
    if not 0.25 <= options.speed <= 4:
        raise CommandError("--speed must be from 0.25 to 4")
    run_to_end(_SpeakCommand(options).read_all())


class _SpeakCommand:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        words = options.inputs
        #: The text, if it is not in files.
        self._given: bytes | None = None
        if words in ([], ["-"]):
            if not words and sys.stdin.isatty():
                raise CommandError("give a text or a file, or pipe a text in")
            self._names = [_STANDARD_INPUT]
            self._given = sys.stdin.buffer.read()
        elif any(os.path.isfile(word) or _FILE_NAME.fullmatch(word) for word in words):
            self._names = words
        else:
            self._names = [_GIVEN_TEXT]
            self._given = os.fsencode(" ".join(words))
        files = map(Path, words if self._given is None else [])
        self._outputs = OutputFiles(files, options.out, options.force, len(self._names))

    async def read_all(self) -> None:
        batch = InputBatch(len(self._names))
        if fit := batch.prepare(self._names, self._checked_text):
            async with open_backend(self._options, "speech") as backend:
                for name, text in fit:
                    await batch.work(name, partial(self._read, backend, name, text))
        batch.finish()

    def _checked_text(self, name: str) -> str:
        if self._given is None:
            with open(name, "rb") as file:
                text = _as_text(file.read())
        else:
            text = _as_text(self._given)
        self._targets(name)
        return text

    def _targets(self, name: str) -> _Targets:
        # The import is late because it loads FFmpeg, and the other commands must start at once.
        from ray_omni.media.files import format_of

        options = self._options
        source = Path(name) if self._given is None else _UNNAMED
        sound = self._outputs.path_for(source, f".{options.format or 'mp3'}")
        if options.format not in (None, by_name := format_of(sound)):
            raise CommandError(f"--format is {options.format}, but the name in --out is for {by_name}")
        if not options.captions:
            return _Targets(sound, None)
        return _Targets(sound, self._outputs.checked(sound.with_suffix(f".{options.captions}"), was_named=False))

    async def _read(self, backend: Backend, name: str, text: str, on_progress: OnProgress) -> Callable[[], None]:
        from ray_omni.cli.files.narration import narrate
        from ray_omni.media.files import format_of
        from ray_omni.text.subtitles import make_cues, write_subtitles

        options = self._options
        fields = {key: getattr(options, key) for key in ("voice", "language", "instructions", "read_code", "seed")}
        request = Request(say=text, speak=True, return_word_times=bool(options.captions), **fields)
        # The names are checked again, since an earlier input may have taken them.
        sound, captions = self._targets(name)
        with ExitStack() as files, renaming({"say": "the text"}):
            file = files.enter_context(self._outputs.writing(sound))
            narration = await narrate(backend, request, file, format_of(sound), options.speed, on_progress)
            if captions:
                subtitles = write_subtitles(make_cues(narration.words), options.captions)
                files.enter_context(self._outputs.writing(captions)).write(subtitles.encode())

        def announce() -> None:
            minutes, seconds = divmod(round(narration.seconds), 60)
            say(printable(f"Wrote {sound} ({minutes}:{seconds:02})" + (f" and {captions}" if captions else "")))
            if narration.left_out:
                say(printable(f"The voice cannot read, and left out: {', '.join(narration.left_out[:_MOST_LISTED])}"))

        return announce


def _as_text(data: bytes) -> str:
    try:
        text = decode_text(data)
    except UnicodeError:
        text = None
    # UTF-16 with no byte order mark passes for UTF-8, with a zero after each letter.
    if text is None or "\0" in text:
        raise CommandError("it is not UTF-8 text. Save it as plain text in UTF-8, and try again")
    if not text.strip():
        raise CommandError("it has no text")
    return _COLOUR_CODE.sub("", text)
