"""Kokoro and Piper, through Ray and HTTP, beside their own graphs on onnxruntime."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import torch

from bench import baselines, servers
from bench.comparison import Comparison, Setup, Side
from ray_omni.environment import stay_local
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.loading.onnx import load_onnxruntime
from ray_omni.models.kokoro.phonemes import KokoroPhonemiser
from ray_omni.models.kokoro.reference import OnnxKokoro
from ray_omni.models.kokoro.styles import Styles
from ray_omni.models.kokoro.weights import MODEL_FILE
from ray_omni.models.piper.voice_file import VoiceFile
from tests.support.kokoro import KOKORO, published_voices

_KOKORO_VOICE = "af_heart"
_PIPER_VOICE = "en_US-ljspeech-medium"
_SENTENCES_PER_ROUND = 8

Speak = Callable[[str], object]


def _onnx_kokoro(threads: int) -> Speak:
    torch.set_num_threads(threads)
    checkpoint = Checkpoint(KOKORO)
    reference = OnnxKokoro(checkpoint.path(MODEL_FILE))
    styles = Styles(published_voices(), "voices")
    tables = styles.load(reference.style_width)
    locale = styles.locale(_KOKORO_VOICE)
    phonemiser = KokoroPhonemiser(checkpoint, [locale])

    def speak(text: str) -> object:
        phonemes = phonemiser.phonemes(text, locale)
        return reference(phonemiser.ids(phonemes), styles.style(tables, _KOKORO_VOICE, len(phonemes)))

    return speak


def _onnx_piper(threads: int) -> Speak:
    runtime = load_onnxruntime()
    from piper import PiperVoice

    files = VoiceFile(_PIPER_VOICE)
    voice = PiperVoice.load(files.file(".onnx"), files.file(".onnx.json"))
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    voice.session = runtime.InferenceSession(files.file(".onnx"), options, providers=["CPUExecutionProvider"])
    return lambda text: list(voice.synthesize(text))


def _time_rounds(speak: Speak, rounds: int) -> list[dict[str, float]]:
    """Each round speaks its own sentences, one after another. Those with digits are left out."""
    lines = Path(__file__).with_name("sentences.txt").read_text().splitlines()
    sentences = [line for line in lines if not any(map(str.isdigit, line))]
    speak(sentences[-1])
    measures = []
    for first in range(0, rounds * _SENTENCES_PER_ROUND, _SENTENCES_PER_ROUND):
        began = time.perf_counter()
        for sentence in sentences[first : first + _SENTENCES_PER_ROUND]:
            speak(sentence)
        measures.append({"job_s": time.perf_counter() - began})
    return measures


def _baseline(load: Callable[[int], Speak], rounds: int) -> Side:
    """On whichever number of threads suits it."""
    stay_local(keep_home=True)
    speakers = {threads: load(threads) for threads in {1, os.cpu_count() or 1}}
    threads = min(speakers, key=lambda count: _time_rounds(speakers[count], 1)[0]["job_s"])
    return Side(
        f"onnxruntime {load_onnxruntime().__version__}, {threads} threads", _time_rounds(speakers[threads], rounds)
    )


def voices(setup: Setup) -> Iterator[Comparison]:
    kokoro = (KOKORO, f"stages.talker.voice_dir={published_voices()}")
    for served, voice, load in (kokoro, _KOKORO_VOICE, _onnx_kokoro), ((_PIPER_VOICE,), _PIPER_VOICE, _onnx_piper):
        baseline = baselines.in_own_process(_baseline, load, setup.rounds)
        with servers.ray_omni(*served) as server, httpx.Client(base_url=server.url, timeout=120) as http:

            def speak(text: str, voice: str = voice) -> object:
                body = {"input": text, "voice": voice, "response_format": "pcm"}
                return http.post("/v1/audio/speech", json=body).raise_for_status()

            ours = Side("ray_omni", _time_rounds(speak, setup.rounds))
        yield Comparison(f"{served[0]}, {_SENTENCES_PER_ROUND} sentences in turn", ours, baseline)
