"""The listeners on recorded human speech: their word errors, and their speed beside other runtimes."""

import asyncio
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx
import jiwer
import numpy as np
import torch
import transformers
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from bench import servers
from bench.comparison import Comparison, Setup, Side
from ray_omni import Audio
from ray_omni.local import open_pipeline
from ray_omni.media.resample import at_rate
from tests.media.files import audio_file
from tests.support import speech
from tests.support.parakeet import PARAKEET
from tests.support.parakeet import reference as parakeet_reference

MODEL = "openai/whisper-base"
RATE = 16_000
#: How many prompts of each of the four kinds are drawn. With 40, one word would move a column by 2.5 points.
_CLIPS = 100
_SEED = 0
_http = httpx.Client(timeout=600)

Recognise = Callable[[np.ndarray], str]
#: Its kind, its samples and its text.
_Clip = tuple[str, np.ndarray, str]


def plain_whisper() -> Recognise:
    """transformers in float32 with the 30 s window, encoding once and detecting the language, as the listener does."""
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)

    @torch.inference_mode()
    def recognise(samples: np.ndarray) -> str:
        encoded = model.get_encoder()(processor(samples, sampling_rate=RATE, return_tensors="pt").input_features)
        tokens = model.generate(encoder_outputs=encoded, task="transcribe", max_new_tokens=200)
        return processor.decode(tokens[0], skip_special_tokens=True)

    return recognise


def load_faster_whisper(setup: Setup) -> Any:
    import ctranslate2
    import faster_whisper

    threads = os.cpu_count() or 1
    print(
        f"faster-whisper {faster_whisper.__version__}, CTranslate2 {ctranslate2.__version__}, int8, {threads} threads"
    )
    converter = ctranslate2.converters.TransformersConverter(
        MODEL, copy_files=["tokenizer.json", "preprocessor_config.json"]
    )
    folder = converter.convert(str(setup.folder / "faster-whisper"), quantization="int8", force=True)
    return faster_whisper.WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=threads)


def _faster_whisper(setup: Setup) -> Recognise:
    model = load_faster_whisper(setup)
    # Its quickest way. Left to detect the language, it would encode the clip twice.
    options = {"beam_size": 1, "temperature": 0, "without_timestamps": True, "language": "en"}
    return lambda samples: "".join(segment.text for segment in model.transcribe(samples, **options)[0])


def word_errors(texts: list[str], heard: list[str]) -> float:
    normaliser = EnglishTextNormalizer({})

    def normalise(text: str) -> str:
        # Whisper's normaliser leaves a full stop for an ellipsis, which would count as a word.
        return " ".join(word for word in normaliser(text).split() if word != ".")

    return 100 * jiwer.wer([normalise(text) or text.lower() for text in texts], list(map(normalise, heard)))


def _timed(recognise: Recognise, samples: np.ndarray) -> float:
    samples = samples + np.random.default_rng().normal(0, 1e-5, len(samples)).astype(np.float32)  # No cache knows it.
    began = time.perf_counter()
    recognise(samples)
    return time.perf_counter() - began


def hearing(setup: Setup) -> Iterator[Comparison]:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(os.cpu_count() or 1)
    clips = _clips()
    with listening(MODEL) as whisper:
        yield _word_errors(clips, {"Whisper": whisper, "transformers, 30 s": plain_whisper()})
        yield _speed(setup, clips, {"Whisper": whisper, "faster-whisper, int8": _faster_whisper(setup)})


def parakeet(setup: Setup) -> Iterator[Comparison]:
    """Both listeners are served through Ray and HTTP, so that they hear the same files, which hold 16 bits."""
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(os.cpu_count() or 1)
    clips = _clips()
    with servers.ray_omni(PARAKEET) as server:
        rounded = partial(transcribe_by_http, server.url)
        yield _speed(setup, clips, {"Parakeet, int8": rounded, "transformers": parakeet_reference(PARAKEET)})
        # Its float32 tokens are those of transformers, which is several times slower.
        with servers.ray_omni(PARAKEET, "stages.listener.quantization=null") as unrounded:
            exact = partial(transcribe_by_http, unrounded.url)
            yield _word_errors(clips, {"Parakeet, int8": rounded, "float32": exact})


def _clips() -> list[_Clip]:
    kinds = speech.corpus(_CLIPS, _SEED)
    return [(kind, at_rate(clip.audio, RATE).numpy(), clip.text) for kind in kinds for clip in kinds[kind]]


def transcribe_by_http(url: str, samples: np.ndarray, **fields: str) -> str:
    file = audio_file(samples, RATE, "float")
    reply = _http.post(f"{url}/v1/audio/transcriptions", files={"file": file}, data=fields)
    return reply.raise_for_status().json()["text"]


@contextmanager
def listening(model: str | dict[str, Any]) -> Iterator[Callable[..., str]]:
    """A listener in this process, as a function of samples at `RATE` and of a language."""
    with asyncio.Runner() as loop:
        pipeline = loop.run((opening := open_pipeline(model)).__aenter__())
        try:
            yield lambda samples, language=None: loop.run(pipeline.transcribe(Audio(samples, RATE), language))
        finally:
            loop.run(opening.__aexit__(None, None, None))


def _word_errors(clips: list[_Clip], listeners: dict[str, Recognise]) -> Comparison:
    def errors(name: str, recognise: Recognise) -> Side:
        heard = [recognise(samples) for _, samples, _ in clips]
        rates = {"all": word_errors([text for *_, text in clips], heard)}
        for kind in dict.fromkeys(kind for kind, *_ in clips):
            pairs = [(text, found) for (own, _, text), found in zip(clips, heard, strict=True) if own == kind]
            rates[kind] = word_errors(*map(list, zip(*pairs, strict=True)))
        return Side(name, [rates], {"heard": heard})

    title = f"Word errors, %, in {len(clips)} clips of {sum(len(text.split()) for *_, text in clips)} words"
    ours, *baselines = (errors(name, recognise) for name, recognise in listeners.items())
    return Comparison(title, ours, next(iter(baselines), None))


def _speed(setup: Setup, clips: list[_Clip], sides: dict[str, Any]) -> Comparison:
    spans = {"under 2 s": (0, 2), "2 to 5 s": (2, 5), "5 to 10 s": (5, 10)}
    groups = {name: [s for _, s, _ in clips if a <= len(s) / RATE < b][:5] for name, (a, b) in spans.items()}
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for _ in range(setup.rounds + 1):
        for name, recognise in sides.items():
            times = {span: statistics.median(map(partial(_timed, recognise), some)) for span, some in groups.items()}
            rounds[name].append(times)
    return Comparison("Seconds to transcribe one clip", *(Side(name, rounds[name][1:]) for name in sides))
