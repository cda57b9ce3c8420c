"""An independent listener, to check that speech says what the text does."""

from functools import cache

import jiwer
import soxr
import transformers
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

CPU_DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def whisper():
    return transformers.pipeline("automatic-speech-recognition", "openai/whisper-base", device="cpu")


def hear(samples, sample_rate) -> str:
    wave = soxr.resample(samples.astype("float32"), sample_rate, 16_000)
    options = {"language": "en", "num_beams": 1}
    return whisper()(wave, return_timestamps=len(wave) > 30 * 16_000, generate_kwargs=options)["text"].strip()


def word_error_rate(said: str, heard: str) -> float:
    normalise = EnglishTextNormalizer({})
    return jiwer.wer(normalise(said), normalise(heard))
