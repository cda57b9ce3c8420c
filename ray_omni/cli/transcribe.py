"""Write down the speech in sound or video files, as text or as subtitles."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Literal

from ray_omni.cli.files.backend import Backend, add_backend, open_backend
from ray_omni.cli.files.batch import InputBatch, OnProgress, printable, run_to_end
from ray_omni.cli.files.outputs import OutputFiles, is_folder
from ray_omni.cli.options import CommandError, say
from ray_omni.media.items import Audio
from ray_omni.pipeline.protocol.transcription import Transcription

_DEFAULT_MODEL = "openai/whisper-base"
_SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument(
        "--out",
        metavar="FILE|FOLDER/",
        help="where to write (default: standard output for one input, and beside each of several)",
    )
    parser.add_argument("--format", choices=list(_SUFFIXES), help="(default: by the name in --out, or else text)")
    parser.add_argument("--force", action="store_true", help="replace the outputs of an earlier run")
    parser.add_argument(
        "--language", action="append", default=[], help="such as en. Give several to have it choose among those"
    )
    parser.add_argument("--prompt", default="", help="text that shows names and spellings")
    parser.add_argument("--translate", action="store_true", help="write it in English")
    add_backend(parser, _DEFAULT_MODEL)


def run(options: argparse.Namespace) -> None:
    options.out = None if options.out == "-" and len(options.files) == 1 else options.out
    options.format = _format(options)
    run_to_end(_transcribe_all(options))


def _format(options: argparse.Namespace) -> str:
    if not options.out or is_folder(options.out):
        return options.format or "text"
    by_name = next((name for name, suffix in _SUFFIXES.items() if options.out.lower().endswith(suffix)), None)
    if by_name and options.format not in (None, by_name):
        raise CommandError(f"--format is {options.format}, but the name in --out is for {by_name}")
    if not (by_name or options.format):
        raise CommandError(f"--out: end the name with one of {', '.join(_SUFFIXES.values())}, or give --format")
    return by_name or options.format


async def _transcribe_all(options: argparse.Namespace) -> None:
    names = options.files
    outputs = OutputFiles(map(Path, names), options.out, options.force, len(names))

    def target(name: str) -> Path | None:
        """The output's path, or None for standard output."""
        with open(name, "rb") as file:
            if not file.seekable():
                raise CommandError("it is a pipe, and the recording must be read twice. Save it to a file first")
        if len(names) == 1 and not options.out:
            return None
        return outputs.path_for(Path(name), _SUFFIXES[options.format])

    async def transcribe(backend: Backend, name: str, on_progress: OnProgress) -> Callable[[], None]:
        # The name is checked again, since an earlier input may have taken it.
        path = target(name)
        with outputs.writing(path) if path else nullcontext() as file:
            result = (await _result(backend, Path(name), options, on_progress)).encode()
            if file:
                file.write(result)
                return partial(say, printable(f"Wrote {path}"))
        return partial(_print, result)

    batch = InputBatch(len(names))
    if fit := batch.prepare(names, target):
        async with open_backend(options, "transcription") as backend:
            for name, _ in fit:
                await batch.work(name, partial(transcribe, backend, name))
    batch.finish()


async def _result(backend: Backend, path: Path, options: argparse.Namespace, on_progress: OnProgress) -> str:
    # The import is late because it takes seconds, and the other commands must start at once.
    from ray_omni.cli.files.recording import transcribe_recording

    languages = [code.strip() for given in options.language for code in given.split(",") if code.strip()]

    def request_for(part: Audio) -> Transcription:
        only_language = languages[0] if len(languages) == 1 else None
        times: Literal["segment"] | None = None if options.format == "text" else "segment"
        return Transcription(part, only_language, options.prompt, options.translate, times, languages=languages)

    transcript, seconds = await transcribe_recording(backend, path, request_for, on_progress)
    if options.format == "text":
        return f"{transcript.text}\n"
    if options.format != "json":
        return transcript.subtitles(options.format)
    fields = {"text": transcript.text, "duration": seconds, "language": transcript.language or "unknown"}
    return json.dumps(fields | transcript.verbose(words=True), ensure_ascii=False) + "\n"


def _print(result: bytes) -> None:
    """Subtitles and JSON are UTF-8, whatever the terminal's encoding is."""
    sys.stdout.buffer.write(result)
    sys.stdout.flush()
