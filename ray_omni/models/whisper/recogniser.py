"""Transcribes one window of sound with Whisper, as a generator whose steps the listener stage batches."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_omni.common.blame import renaming
from ray_omni.common.errors import ConfigError
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.whisper import alignment
from ray_omni.models.whisper.network import Network, Row
from ray_omni.models.whisper.picker import Pick, Picker
from ray_omni.models.whisper.vocabulary import Vocabulary
from ray_omni.models.whisper.window import POSITION_S, Window
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, TranscriptSegment, Word
from ray_omni.stages.coverage import Clip, Draft, Utterance
from ray_omni.stages.recogniser import SAMPLE_RATE, Hints, Recogniser
from ray_omni.stages.segments import in_segments

_POSITION_SAMPLES = round(POSITION_S * SAMPLE_RATE)
#: More than anyone says in English. Past it, text that repeats itself is a loop. Other text goes on.
_TOKENS_PER_SECOND = 12
#: The voice detector's score above which a frame may be speech.
_VOICED = 0.3
#: A single such frame is a click, or the end of a breath.
_LEAST_VOICED_FRAMES = 2
#: A window is wordless if Whisper gives no speech more than this chance, and its text less than this mean log
#: probability. Where the voice detector hears no voice, as in some song, either is enough, and the bounds are tighter.
_BOUNDS_WITH_VOICE = (0.6, -1.0)
_BOUNDS_WITHOUT = (0.2, -0.7)
#: A clip with less speech than this is taken to be in the language of the speech around it, unless another language is
#: this many times as likely.
_FEW_WORDS_S = 1.5
_ODDS_TO_CHANGE_LANGUAGE = 20
#: An utterance is doubted unless its window's language is this many times as likely as any other.
_ODDS_TO_TRUST_LANGUAGE = 4
#: A shorter utterance says too little about its language.
_SHORTEST_TO_IDENTIFY_S = 0.6


class Added(NamedTuple):
    """What a window asks of the decoder's next step."""

    tokens: list[int]
    #: Whether the token that follows them is the first of the text.
    precede_text: bool = False


#: What a window gets back: the pick, and the last token's queries for `Network.attention`.
_Decoded = tuple[Pick, torch.Tensor]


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
        most_no_speech, least_logprob = _BOUNDS_WITH_VOICE if has_voice else _BOUNDS_WITHOUT
        doubts_speech = self.no_speech > most_no_speech
        doubts_text = self.has_looped or not self.tokens or bool(np.mean(self.logprobs) < least_logprob)
        if has_voice:
            return doubts_speech and doubts_text
        return doubts_speech or doubts_text


class WhisperRecogniser(Recogniser):
    #: Whisper takes 30 s at a time, but drops words near the end of a full window.
    window_s = 25

    def __init__(self, checkpoint: Checkpoint, graphs: Graphs, quantization: str | None, fits_window: bool) -> None:
        # The import is late because it takes seconds, and every replica of a cascade imports this file.
        from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperTokenizer

        model = checkpoint.pretrained_model(WhisperForConditionalGeneration, dtype=graphs.kernels.dtype)
        if model.config.activation_function != "gelu":
            raise ConfigError(f"model: {checkpoint.name} has another activation than Whisper's GELU")
        self._extractor = checkpoint.pretrained(WhisperFeatureExtractor)
        self._fits_window = fits_window
        self.vocabulary = Vocabulary(checkpoint.pretrained(WhisperTokenizer), model)
        self.network = Network(graphs, model, self.rows, quantization)
        self._picker = Picker(graphs, self.network.head, self.vocabulary, self.rows)
        self._warm_up()

    def checked(self, hints: Hints) -> Hints:
        if not hints.languages:
            return replace(hints, language=self.vocabulary.language(hints.language))
        with renaming({"language": "languages"}):
            codes = map(self.vocabulary.language, hints.languages)
            return replace(hints, languages=tuple(sorted(set(filter(None, codes)))))

    def transcribe(self, clip: Clip, hints: Hints, row: int) -> Generator[Added | None, Any, Draft]:
        """It yields None while it encodes. After that it yields tokens to add to its row."""
        return self._transcribe(clip, hints, self.network.rows[row])

    def decode(self, rows: Sequence[int], inputs: Sequence[Added]) -> list[_Decoded]:
        network = self.network
        states, queries = network.decode([network.rows[row] for row in rows], [added.tokens for added in inputs])
        picks = self._picker(states, [added.precede_text for added in inputs])
        return list(zip(picks, queries, strict=True))

    def stats(self) -> dict[str, Any]:
        return self.network.graphs.stats()

    def _transcribe(self, clip: Clip, hints: Hints, row: Row) -> Generator[Added | None, Any, Draft]:
        has_voice = int((clip.voice_scores >= _VOICED).sum()) >= _LEAST_VOICED_FRAMES
        for window in self._windows(clip.seconds):
            yield from self.network.encode(self._features(clip.samples, window), window, row)
            found = yield from self._decode(clip, hints, row, has_voice)
            if found.is_wordless(has_voice):
                return Draft(TranscriptDelta("", []))
            if not found.has_looped:
                break
        text = self.vocabulary.text(found.tokens).strip()
        if not text:
            return Draft(TranscriptDelta("", []))
        transcript = TranscriptDelta(f" {text}", found.tokens, found.language, self._segments(found, clip, hints, row))
        if found.has_overflowed:
            return Draft(transcript, doubted=clip.utterances())
        if hints.language:
            return Draft(transcript)
        return Draft(transcript, doubted=(yield from self._foreign_utterances(clip, hints, found.language, row)))

    def _windows(self, seconds: float) -> list[Window]:
        """The window to encode, and then the full one in case the decoder loops."""
        full = Window.full(self.network.max_positions)
        first = Window.fitted(full.size, seconds) if self._fits_window else full
        return [full] if first == full else [first, full]

    def _features(self, samples: np.ndarray, window: Window) -> torch.Tensor:
        length = window.dense * _POSITION_SAMPLES
        batch = self._extractor(samples, sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="pt")
        return batch.input_features[0]

    def _decode(self, clip: Clip, hints: Hints, row: Row, has_voice: bool) -> Generator[Added, _Decoded, _Pass]:
        vocabulary = self.vocabulary
        # The start token goes alone at first, since a prompt would sway both the language and the chance of no speech.
        pick, _ = yield Added([vocabulary.start])
        language = hints.language or self._detect_language(pick, clip, hints)
        found = _Pass(language, pick.no_speech)
        if not has_voice and found.no_speech > _BOUNDS_WITHOUT[0]:
            return found
        new = vocabulary.task(language, hints.translate)
        if context := vocabulary.context(clip.prompt, self.network.max_tokens // 2):
            row.tokens = 0
            new = [*context, vocabulary.start, *new]
        while True:
            pick, query = yield Added(new, precede_text=not found.tokens)
            token = pick.token
            found.logprobs.append(pick.logprob)
            found.queries.append(query)
            if token == vocabulary.end:
                return found
            is_full = row.tokens == self.network.max_tokens
            is_long = is_full or len(found.tokens) >= 16 + _TOKENS_PER_SECOND * clip.seconds
            if is_long and (kept := _before_repeats(found.tokens)):
                found.has_looped = True
                del found.tokens[kept:], found.logprobs[kept + 1 :], found.queries[kept + 1 :]
                return found
            if is_full:
                found.has_overflowed = True
                return found
            new = [token]
            found.tokens.append(token)

    def _detect_language(self, pick: Pick, clip: Clip, hints: Hints) -> str:
        scores = self.vocabulary.language_scores(pick.language_logits, hints.languages)
        speech_s = sum(span.end - span.start for span in clip.utterances())
        if clip.likely_language in scores and speech_s < _FEW_WORDS_S:
            scores[clip.likely_language] += math.log(_ODDS_TO_CHANGE_LANGUAGE)
        return max(scores, key=scores.__getitem__)

    def _foreign_utterances(
        self, clip: Clip, hints: Hints, language: str, row: Row
    ) -> Generator[Added, _Decoded, list[Utterance]]:
        """The utterances that may not be in the window's language.

        Whisper sometimes translates such an utterance, so that words cover it and yet are not what was said. To detect
        one, the decoder takes a single step in which it sees only that utterance. Nothing is encoded again.
        """
        utterances = [span for span in clip.utterances() if span.end - span.start >= _SHORTEST_TO_IDENTIFY_S]
        if len(utterances) < 2 or not self.vocabulary.is_multilingual:
            return []
        encoded = row.window
        foreign = []
        for utterance in utterances:
            row.window = encoded.showing_only(utterance.start, utterance.end, clip.seconds)
            row.tokens = 0
            pick, _ = yield Added([self.vocabulary.start])
            scores = self.vocabulary.language_scores(pick.language_logits, hints.languages)
            lead = scores.pop(language) - max(scores.values(), default=-math.inf)
            if lead < math.log(_ODDS_TO_TRUST_LANGUAGE):
                foreign.append(utterance)
        return foreign

    def _segments(self, found: _Pass, clip: Clip, hints: Hints, row: Row) -> list[TranscriptSegment]:
        text = self.vocabulary.text
        positions = len(clip.samples) // _POSITION_SAMPLES
        times = alignment.token_starts(self.network.attention(row, found.queries, positions))
        frames = (np.arange(positions) * POSITION_S / clip.frame_s).astype(int)
        voiced = clip.voice_scores[frames] >= _VOICED
        firsts = alignment.word_starts(found.tokens, text, "en" if hints.translate else found.language)
        words = []
        for first, end in pairwise([*firsts, len(found.tokens)]):
            span = alignment.without_silence(times[first], times[end], voiced)
            began, ended = (round(clip.start_s + position * POSITION_S, 2) for position in span)
            words.append(Word(text(found.tokens[first:end]), began, ended, found.tokens[first:end]))
        return in_segments(words, found.logprobs, found.no_speech)

    def _warm_up(self) -> None:
        """Run the encoder once, since its first run is slow."""
        silence = np.zeros(SAMPLE_RATE, np.float32)
        window = self._windows(seconds=1)[0]
        for _ in self.network.encode(self._features(silence, window), window, self.network.rows[0]):
            pass


def _before_repeats(tokens: list[int]) -> int | None:
    """If the last half or so is one phrase three times or more: how many tokens are left without the repeats."""
    for period in range(1, len(tokens) // 3 + 1):
        start = len(tokens) - period
        while start and tokens[start - 1] == tokens[start - 1 + period]:
            start -= 1
        if len(tokens) - start >= max(3 * period, len(tokens) // 3):
            return start + period
    return None
