"""A Whisper checkpoint's control tokens, and its text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ray_omni.common.errors import BadRequest, quoted
from ray_omni.text.languages import language_code

#: English-only checkpoints have one token fewer than this, and are given neither a language nor a task.
MULTILINGUAL_SIZE = 51_865
_TIMESTAMPS = 1501


class Vocabulary:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        self._tokenizer = tokenizer.backend_tokenizer
        # So that a control token typed into a prompt stays text.
        self._tokenizer.encode_special_tokens = True
        ids = tokenizer.get_vocab()
        config = model.generation_config
        self.start = ids["<|startoftranscript|>"]
        self.end = ids["<|endoftext|>"]
        self._previous = ids["<|startofprev|>"]
        self._no_timestamps = ids["<|notimestamps|>"]
        #: Its name differs between checkpoints.
        self.no_speech = self._no_timestamps - 1
        self._tasks = {False: ids["<|transcribe|>"], True: ids["<|translate|>"]}
        self.is_multilingual = model.config.vocab_size >= MULTILINGUAL_SIZE
        known = LANGUAGES if self.is_multilingual else ()
        self._languages = {code: ids[f"<|{code}|>"] for code in known if f"<|{code}|>" in ids}
        self.language_tokens = list(self._languages.values())
        #: The language of a request that names none. With None, it is detected.
        self._default: str | None = None
        self._default = self.language(self._fine_tuned_language(config))
        #: This is added to the logits. The first token has a mask of its own.
        self.mask = np.zeros(model.config.vocab_size, np.float32)
        self.mask[self.end + 1 : self._no_timestamps + 1 + _TIMESTAMPS] = -np.inf
        self.mask[config.suppress_tokens or []] = -np.inf
        self.first_mask = self.mask.copy()
        self.first_mask[config.begin_suppress_tokens or []] = -np.inf

    def _fine_tuned_language(self, generation_config: Any) -> str:
        """A checkpoint that is fine-tuned for one language says so in one of two ways."""
        forced = {token for _, token in getattr(generation_config, "forced_decoder_ids", None) or ()}
        for code, token in self._languages.items():
            if token in forced:
                return code
        return (getattr(generation_config, "language", "") or "").strip("<|>")

    def language(self, wanted: str | None) -> str | None:
        """The code for a name or a tag such as pt-BR. None means that it is to be detected."""
        code = language_code(wanted)
        if not code:
            return self._default
        if code not in (self._languages or {"en"}):
            raise BadRequest(f"The listener does not know the language {quoted(wanted or code)}.", "language")
        return code

    def language_scores(self, logits: Sequence[float], among: Sequence[str] = ()) -> dict[str, float]:
        """The logit of each language `among` those codes, or else of all. `logits` are those of `language_tokens`."""
        if not self._languages:
            return {"en": 0.0}
        scores = dict(zip(self._languages, logits, strict=True))
        return {code: scores[code] for code in among or scores}

    def context(self, prompt: str, most: int) -> list[int]:
        """The tokens that go before `start`: a mark and the end of the prompt, `most` in all."""
        if not prompt:
            return []
        tokens = self._tokenizer.encode(f" {prompt}", add_special_tokens=False).ids
        text_tokens = [token for token in tokens if token < self.end]
        return [self._previous, *text_tokens[1 - most :]]

    def task(self, language: str, translate: bool) -> list[int]:
        """The tokens that go after `start`."""
        chosen = [self._languages[language], self._tasks[translate]] if self._languages else []
        return [*chosen, self._no_timestamps]

    def text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)
