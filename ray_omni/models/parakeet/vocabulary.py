"""Parakeet's tokens: their text, and which of them each language may use."""

from collections.abc import Sequence

import numpy as np
import regex
from tokenizers import Tokenizer

from ray_omni.common.errors import BadRequest, quoted
from ray_omni.text.languages import language_code

#: The languages of the multilingual checkpoint, by the script that they are written in.
_LANGUAGES = {
    "Latin": "cs da de en es et fi fr hr hu it lt lv mt nl pl pt ro sk sl sv",
    "Cyrillic": "bg ru uk",
    "Greek": "el",
}
_SCRIPTS = {code: script for script, codes in _LANGUAGES.items() for code in codes.split()}
#: Such a token is a signal to the model, and has no text.
_CONTROL = regex.compile(r"<[^<>]+>")


class ParakeetVocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        pieces = [tokenizer.id_to_token(token) or "" for token in range(size)]
        #: Each token's text. One that starts a word has a space before it.
        self.texts = ["" if _CONTROL.fullmatch(piece) else piece.replace("▁", " ") for piece in pieces]
        #: For each script, which tokens have a letter of it.
        self._in_script = {}
        for script in _LANGUAGES:
            letter = regex.compile(rf"\p{{{script}}}")
            self._in_script[script] = np.array([bool(letter.search(text)) for text in self.texts])
        # A checkpoint does not name its languages, but those for English alone have no other script.
        is_multilingual = self._in_script["Cyrillic"].any()
        self._languages = sorted(_SCRIPTS) if is_multilingual else ["en"]

    def text(self, tokens: Sequence[int]) -> str:
        return "".join(self.texts[token] for token in tokens)

    def language(self, wanted: str, param: str) -> str:
        """The code for a name or a tag such as pt-BR. `param` is the field that gave it."""
        code = language_code(wanted)
        if code not in self._languages:
            known = ", ".join(self._languages)
            raise BadRequest(f"The listener does not know the language {quoted(wanted)}. It knows {known}.", param)
        return code

    def foreign_tokens(self, languages: Sequence[str]) -> np.ndarray:
        """For each token, whether it is in a script that none of these languages has. With no language, none is."""
        is_foreign = np.zeros(len(self.texts), bool)
        if languages:
            for script in _LANGUAGES.keys() - {_SCRIPTS[code] for code in languages}:
                is_foreign |= self._in_script[script]
        return is_foreign
