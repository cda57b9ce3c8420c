"""Transcribes one window of sound with Parakeet, as a generator whose steps the listener stage batches."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.transfer import upload
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.parakeet.encoder import ConformerBlock, Subsampling, distance_encodings
from ray_omni.models.parakeet.transducer import Transducer, TransducerInput, TransducerPick
from ray_omni.models.parakeet.vocabulary import ParakeetVocabulary
from ray_omni.models.parakeet.weights import LayerReader
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, Word
from ray_omni.stages.coverage import Clip, Draft
from ray_omni.stages.pauses import split_at_pauses
from ray_omni.stages.recogniser import SAMPLE_RATE, EncoderStep, Hints, Recogniser
from ray_omni.stages.segments import in_segments

#: The features are normalised over the clip, which takes more than one of them. No word is as short as this.
_SHORTEST_S = 0.05
#: Silence to follow a recording. Without it, Parakeet takes a tightly cut sentence to go on, and adds a word.
END_SILENCE_S = 0.25


class _TimedToken(NamedTuple):
    token: int
    logprob: float
    #: The frame at which the token was written, and the frame to which its duration leads.
    start: int
    end: int


class ParakeetRecogniser(Recogniser):
    #: Where a sentence is cut off, Parakeet makes up an end for it. So it hears on past each cut.
    surroundings_s = 3

    def __init__(self, checkpoint: Checkpoint, graphs: Graphs, quantization: str | None) -> None:
        # The import is late because it takes seconds, and every replica of a cascade imports this file.
        from transformers import ParakeetFeatureExtractor, ParakeetTDTConfig

        self._config = checkpoint.pretrained(ParakeetTDTConfig)
        self._extractor = checkpoint.pretrained(ParakeetFeatureExtractor)
        kernels = graphs.kernels
        self._kernels = kernels
        self._graphs = graphs
        tokenizer = Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
        self.vocabulary = ParakeetVocabulary(tokenizer, self._config.vocab_size)

        encoder = self._config.encoder_config
        self._frame_s = self._extractor.hop_length * encoder.subsampling_factor / SAMPLE_RATE
        longest_s = self.window_s + 2 * self.surroundings_s
        distances = distance_encodings(math.ceil(longest_s / self._frame_s) + 1, encoder.hidden_size)
        exact = LayerReader(checkpoint, kernels)
        rounded = replace(exact, quantization=quantization)
        self._subsampling = Subsampling(exact.under("encoder.subsampling"), encoder)
        self._blocks = [
            ConformerBlock(rounded.under(f"encoder.layers.{layer}"), encoder.num_attention_heads, distances)
            for layer in range(encoder.num_hidden_layers)
        ]
        self._to_joint = exact.linear("encoder_projector")
        self.decoder = Transducer(rounded, self._config, graphs, self.rows)
        if kernels.device.type != "cpu":
            # A GPU takes hardly longer over a full batch than over one window.
            self.encoder_batch_s = self.rows * self.window_s

    def checked(self, hints: Hints) -> Hints:
        if hints.language:
            code = self.vocabulary.language(hints.language, "language")
            return replace(hints, language=code, languages=(code,))
        return replace(hints, languages=tuple(self.vocabulary.language(name, "languages") for name in hints.languages))

    def transcribe(self, clip: Clip, hints: Hints, row: int) -> Generator[Any, Any, Draft]:
        if clip.seconds < _SHORTEST_S:
            return Draft(TranscriptDelta("", []))
        before = _up_to_a_pause(clip.surroundings.before[::-1])[::-1]
        after = _up_to_a_pause(clip.surroundings.after)
        ending = after if len(after) else np.zeros(round(END_SILENCE_S * SAMPLE_RATE), np.float32)
        states = self._subsampling(self._features(np.concatenate([before, clip.samples, ending])))
        for layer in range(len(self._blocks)):
            states = yield EncoderStep(layer, states)
        frames = self._kernels.linear(states, self._to_joint)
        tokens = yield from self._search(frames, self.vocabulary.foreign_tokens(hints.languages))

        words = []
        logprobs: list[float] = []
        lead_s = len(before) / SAMPLE_RATE
        for own in self._by_word(tokens):
            start, end = (frame * self._frame_s - lead_s for frame in self._frames_of(own))
            # The window on the other side of a cut finds about the same middle, so just one of the two takes the word.
            middle = (start + end) / 2
            if middle >= 0 and (middle < clip.seconds or not len(after)):
                # A word that is written late, in the silence, is given the clip's last frame.
                start = min(start, clip.seconds - self._frame_s)
                start, end = (round(clip.start_s + min(max(time, 0), clip.seconds), 2) for time in (start, end))
                ids = [timed.token for timed in own]
                words.append(Word(f" {self.vocabulary.text(ids).strip()}", start, end, ids))
                logprobs += [timed.logprob for timed in own]
        text = "".join(word.text for word in words)
        if not text.strip():
            return Draft(TranscriptDelta("", []))
        token_ids = [token for word in words for token in word.tokens]
        return Draft(TranscriptDelta(text, token_ids, hints.language, in_segments(words, logprobs)))

    def encode(self, layer: int, states: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return self._blocks[layer](states)

    def decode(self, rows: Sequence[int], inputs: Sequence[TransducerInput]) -> Sequence[TransducerPick]:
        return self.decoder.step(inputs)

    def stats(self) -> dict[str, Any]:
        return self._graphs.stats()

    def _features(self, samples: np.ndarray) -> torch.Tensor:
        batch = self._extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True)
        return batch.input_features[batch.attention_mask]

    def _search(
        self, frames: torch.Tensor, is_foreign: np.ndarray
    ) -> Generator[TransducerInput, TransducerPick, list[_TimedToken]]:
        """The greedy search. Each step writes a token or a blank, and moves on by the duration that it predicts."""
        config = self._config
        search = self.decoder.start(upload(is_foreign, frames.device, np.bool_))
        found: list[_TimedToken] = []
        frame = 0
        while frame < len(frames):
            token, logprob, duration = yield TransducerInput(search, frames[frame])
            if token == config.blank_token_id:
                search.token = None
                frame += max(duration, 1)
                continue
            search.token = token
            found.append(_TimedToken(token, logprob, frame, frame + duration))
            most = config.max_symbols_per_step
            is_stuck = len(found) >= most and found[-most].start == frame
            frame += max(duration, 1) if is_stuck else duration
        return found

    def _by_word(self, tokens: Sequence[_TimedToken]) -> list[list[_TimedToken]]:
        words: list[list[_TimedToken]] = []
        for own in tokens:
            if not words or self.vocabulary.texts[own.token].startswith(" "):
                words.append([])
            words[-1].append(own)
        return words

    def _frames_of(self, word: Sequence[_TimedToken]) -> tuple[int, int]:
        """A punctuation mark is written in the pause after its word, and is not part of the word's time."""
        spoken = [own for own in word if any(map(str.isalnum, self.vocabulary.texts[own.token]))] or word
        return word[0].start, max(spoken[-1].end, spoken[-1].start + 1)


def _up_to_a_pause(samples: np.ndarray) -> np.ndarray:
    """At least the first half of the samples, to their quietest moment. Half a word can confuse the model."""
    seconds = len(samples) / SAMPLE_RATE
    if seconds < 1:
        return samples
    first, *_ = split_at_pauses(torch.from_numpy(samples.copy()), SAMPLE_RATE, 0.99 * seconds)
    return first.numpy()
