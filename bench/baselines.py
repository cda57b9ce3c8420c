"""What a user would run without a server: transformers, and then Piper, on one request after another."""

import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch
import transformers

from ray_omni.load import Run, Trace
from ray_omni.loading.onnx import load_onnxruntime
from ray_omni.models.piper.voice import PiperSettings
from ray_omni.models.piper.voice_file import VoiceFile
from tests.support.reference import reference_for
from tests.support.samples import endless

T = TypeVar("T")
#: Answers a question, and returns the seconds of speech.
Answerer = Callable[[str], float]


def qwen(model: str, tokens: int, frames: int | None) -> Answerer:
    reference = reference_for(model)

    def answer(question: str) -> float:
        made = reference.answer(endless(question, tokens, frames), vocode=True)
        assert (len(made.token_ids), len(made.codes)) == (tokens, frames)
        return len(made.codes) * (0.08 if reference.is_qwen3 else 0.02)

    return answer


def cascade(model: str, tokens: int, frames: int | None) -> Answerer:
    load_onnxruntime()
    from piper import PiperVoice

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    writer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    files = VoiceFile(PiperSettings().voices[0])
    voice = PiperVoice.load(files.file(".onnx"), files.file(".onnx.json"))

    def answer(question: str) -> float:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        made = writer.generate(**prompt, max_new_tokens=tokens, do_sample=False, eos_token_id=None)
        text = tokenizer.decode(made[0, -tokens:], skip_special_tokens=True)
        return sum(len(chunk.audio_float_array) / chunk.sample_rate for chunk in voice.synthesize(text))

    return answer


def _measure(
    make: Callable[..., Answerer], model: str, tokens: int, frames: int | None, questions: Sequence[str]
) -> tuple[list[tuple[float, float]], float]:
    transformers.logging.set_verbosity_error()
    answer = make(model, tokens, frames)

    def timed(question: str, threads: int) -> tuple[float, float]:
        torch.set_num_threads(threads)
        started = time.perf_counter()
        sound = answer(question)
        return time.perf_counter() - started, sound

    # The baseline gets a warm start, and whichever number of threads suits it.
    timed("Hello", 1)
    threads = min({1, os.cpu_count() or 1}, key=lambda count: min(timed("Hello", count)[0] for _ in range(2)))
    return [timed(question, threads) for question in questions], resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_maxrss / 1e3


def measure(
    make: Callable[..., Answerer], model: object, tokens: int, frames: int | None, questions: Sequence[str]
) -> tuple[list[tuple[float, float]], float]:
    """(seconds taken, seconds of speech) for each question, and the peak memory of a process that does only this."""
    return in_own_process(_measure, make, str(model), tokens, frames, questions)


def in_own_process(function: Callable[..., T], *args: object) -> T:
    """So that its threads, caches and memory are gone before the other side is measured."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def as_run(timings: Sequence[tuple[float, float]], tokens: int) -> Run:
    """All are asked at once, each waits for those before it, and nothing is heard until it is whole."""
    traces = []
    now = 0.0
    for seconds, sound in timings:
        now += seconds
        traces.append(Trace([now], [(now, sound)], now, tokens))
    return Run(traces, now)
