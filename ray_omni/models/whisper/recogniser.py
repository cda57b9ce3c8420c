"""Turns one window of sound into text, as a generator whose steps the listener batches with those of others."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from ray_omni.kernels.operands import BLOCK_SIZE
from ray_omni.models import silero
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.pauses import split_at_pauses
from ray_omni.models.replica import Replica
from ray_omni.models.whisper import alignment
from ray_omni.models.whisper.alignment import POSITION_S
from ray_omni.models.whisper.network import Network, Row
from ray_omni.models.whisper.vocabulary import Vocabulary
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, TranscriptSegment, Word

SAMPLE_RATE = 16_000
_POSITION_SAMPLES = round(POSITION_S * SAMPLE_RATE)
#: A fitted window has this much silence after its clip, and at least this length.
_PADDING_S, _SHORTEST_S = 0.6, 2.5
#: A quieter window is amplified to this peak.
_LEAST_PEAK = 0.1
#: More than anyone says in English. Past it, text that repeats itself is a loop. Other text goes on.
_TOKENS_PER_SECOND = 12
_VOICED = 0.3
#: A window is wordless if Whisper gives no speech more than this chance, and its text less than this mean log
#: probability. Where the voice detector hears no voice, as in some song, either is enough, and the bounds are tighter.
_BOUNDS_WITH_VOICE, _BOUNDS_WITHOUT = (0.6, -1.0), (0.2, -0.7)

#: It yields None while it encodes, or else tokens to add, and is sent what `Network.decode` gives for them.
Steps = Generator[list[int] | None, Any, TranscriptDelta]


@dataclass(frozen=True)
class Hints:
    #: None detects it.
    language: str | None = None
    prompt: str = ""
    translate: bool = False
    timed: bool = False


@dataclass
class _Pass:
    """One decoding of a window."""

    language: str
    no_speech: float
    tokens: list[int] = field(default_factory=list)
    #: These two have an entry for the token that ended it too.
    logprobs: list[float] = field(default_factory=list)
    queries: list[torch.Tensor] = field(default_factory=list)
    has_looped: bool = False
    has_overflowed: bool = False

    def is_wordless(self, has_voice: bool) -> bool:
        most, least = _BOUNDS_WITH_VOICE if has_voice else _BOUNDS_WITHOUT
        doubts = [self.no_speech > most, self.has_looped or not self.tokens or np.mean(self.logprobs) < least]
        return all(doubts) if has_voice else any(doubts)


class Recogniser:
    def __init__(self, checkpoint: Checkpoint, replica: Replica, rows: int) -> None:
        # Late, since it takes seconds and every replica of a cascade imports this file.
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        processor, settings, kernels = checkpoint.pretrained(WhisperProcessor), replica.settings, replica.kernels
        model = checkpoint.pretrained_model(WhisperForConditionalGeneration, dtype=kernels.dtype)
        if model.config.activation_function != "gelu":
            raise ConfigError(f"model: {checkpoint.name} has another activation than Whisper's GELU")
        on_cpu = replica.device.type == "cpu"
        self._extractor, self.vocabulary = processor.feature_extractor, Vocabulary(processor.tokenizer, model)
        self.network = Network(
            kernels, model.to(replica.device).eval(), rows, settings.quantization if on_cpu else None
        )
        self._fits = settings.window == "fit" if settings.window else on_cpu
        self._warm_up()

    def hear(self, samples: np.ndarray, start_s: float, hints: Hints, row: Row) -> Steps:
        samples = samples * np.float32(max(1, _LEAST_PEAK / max(np.abs(samples).max(), 1e-6)))
        seconds, whole = len(samples) / SAMPLE_RATE, self.network.max_positions
        blocks = math.ceil(max(seconds + _PADDING_S, _SHORTEST_S) / POSITION_S / BLOCK_SIZE)
        has_voice = any(score >= _VOICED for score in silero.VoiceDetector().scores(samples))
        for positions in dict.fromkeys([min(blocks * BLOCK_SIZE, whole) if self._fits else whole, whole]):
            yield from self.network.encode(self._features(samples, positions), row)
            found = yield from self._decode(row, seconds, hints, has_voice)
            if found.is_wordless(has_voice):
                return TranscriptDelta("", [])
            if not found.has_looped:
                break
        if found.has_overflowed and seconds > 2 * _SHORTEST_S:
            halves = split_at_pauses(torch.from_numpy(samples), SAMPLE_RATE, 0.7 * seconds)
            starts, parts = accumulate((len(half) / SAMPLE_RATE for half in halves), initial=start_s), []
            for half, start in zip(halves, starts, strict=False):
                parts.append((yield from self.hear(half.numpy(), start, hints, row)))
            return join(parts)
        if not (text := self.vocabulary.text(found.tokens).strip()):
            return TranscriptDelta("", [])
        segments = self._segments(found, samples, start_s, hints, row) if hints.timed else []
        return TranscriptDelta(f" {text}", found.tokens, found.language, segments)

    def _features(self, samples: np.ndarray, positions: int) -> torch.Tensor:
        length = positions * _POSITION_SAMPLES
        return self._extractor(
            samples, sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="pt"
        ).input_features[0]

    def _decode(self, row: Row, seconds: float, hints: Hints, has_voice: bool) -> Generator[list[int], Any, _Pass]:
        vocabulary, most = self.vocabulary, self.network.max_tokens
        # With no prompt before it, which would sway both.
        logits, _ = yield [vocabulary.start]
        found = _Pass(hints.language or vocabulary.detect(logits), float(logits.softmax(0)[vocabulary.no_speech]))
        if not has_voice and found.no_speech > _BOUNDS_WITHOUT[0]:
            return found
        new, mask = vocabulary.task(found.language, hints.translate), vocabulary.first_mask
        if context := vocabulary.context(hints.prompt, most // 2):
            row.tokens, new = 0, [*context, vocabulary.start, *new]
        while True:
            logits, query = yield new
            token, logprob = _best(logits.numpy() + mask)
            found.logprobs.append(logprob)
            found.queries.append(query)
            if token == vocabulary.end:
                return found
            is_full = row.tokens == most
            is_long = is_full or len(found.tokens) >= 16 + _TOKENS_PER_SECOND * seconds
            if is_long and (kept := _before_repeats(found.tokens)):
                found.has_looped = True
                del found.tokens[kept:], found.logprobs[kept + 1 :], found.queries[kept + 1 :]
                return found
            if is_full:
                found.has_overflowed = True
                return found
            new, mask = [token], vocabulary.mask
            found.tokens += new

    def _segments(
        self, found: _Pass, samples: np.ndarray, start_s: float, hints: Hints, row: Row
    ) -> list[TranscriptSegment]:
        positions, text = len(samples) // _POSITION_SAMPLES, self.vocabulary.text
        times = alignment.token_starts(self.network.attention(row, found.queries, positions))
        scores = np.array(list(silero.VoiceDetector().scores(samples)))
        voiced = scores.take((np.arange(positions) * POSITION_S / silero.FRAME_S).astype(int), mode="clip") >= _VOICED
        words, logprobs = [], iter(found.logprobs)
        firsts = alignment.word_starts(found.tokens, text, "en" if hints.translate else found.language)
        for first, end in pairwise([*firsts, len(found.tokens)]):
            span = alignment.without_silence(times[first], times[end], voiced)
            began, ended = (round(start_s + position * POSITION_S, 2) for position in span)
            words.append(Word(text(found.tokens[first:end]), began, ended, found.tokens[first:end]))
        segments = []
        for some in alignment.group(words):
            mean = float(np.mean([next(logprobs) for word in some for _ in word.tokens]))
            said = "".join(word.text for word in some)
            segments.append(TranscriptSegment(said, some[0].start, some[-1].end, some, mean, found.no_speech))
        return segments

    def _warm_up(self) -> None:
        for _ in self.network.encode(self._features(_babble(), self.network.max_positions), self.network.silence):
            pass
        next(silero.VoiceDetector().scores(_babble()))


def join(parts: list[TranscriptDelta]) -> TranscriptDelta:
    return TranscriptDelta(
        "".join(part.text for part in parts),
        [token for part in parts for token in part.token_ids],
        max(parts, key=lambda part: len(part.text)).language,
        [segment for part in parts for segment in part.segments],
    )


def _best(logits: np.ndarray) -> tuple[int, float]:
    """In NumPy, since torch's threads would go on spinning, on the cores that the next step needs."""
    token = int(logits.argmax())
    return token, -math.log(np.exp(logits - logits[token]).sum())


def _before_repeats(tokens: list[int]) -> int | None:
    """If the last half or so is one phrase three times or more: how many tokens are left without the repeats."""
    for period in range(1, len(tokens) // 3 + 1):
        start = len(tokens) - period
        while start and tokens[start - 1] == tokens[start - 1 + period]:
            start -= 1
        if len(tokens) - start >= max(3 * period, len(tokens) // 3):
            return start + period
    return None


def _babble() -> np.ndarray:
    """Two seconds of gliding vowels. The silence after speech stops the decoder, and a window of silence does not."""
    t, harmonics = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE, np.arange(1, 30)[:, None]
    pitch = 130 + 30 * np.sin(2 * np.pi * 0.7 * t)
    first, second = 500 + 250 * np.sin(2 * np.pi * 2.3 * t), 1600 + 500 * np.sin(2 * np.pi * 1.7 * t)
    formants = np.exp(-(((harmonics * pitch - first) / 150) ** 2)) + np.exp(
        -(((harmonics * pitch - second) / 200) ** 2)
    )
    voice = (np.sin(harmonics * 2 * np.pi * pitch.cumsum() / SAMPLE_RATE) / harmonics * (formants + 0.05)).sum(0)
    return (voice * np.sin(4 * np.pi * t) ** 2 / 2).astype(np.float32)
