"""A model's tokenizer and chat template, applied so that text typed by a user stays text."""

import re
import secrets
from collections.abc import Sequence
from itertools import groupby, pairwise, zip_longest
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from ray_omni.pipeline.errors import BadRequest, ContextOverflow
from ray_omni.pipeline.protocol.request import Message

#: Tokenizing takes hundreds of bytes for each character, so a long text is first counted in slices of this many.
_SLICE = 32_768
#: More tokens than a cut between two slices can add.
_TOKENS_PER_CUT = 32


class ChatFormat:
    def __init__(self, tokenizer: Any, template: str, context: int, *, typed_parts: bool) -> None:
        """With `typed_parts` the template takes a list of parts for each message, and otherwise a string."""
        self.tokenizer = tokenizer
        self.context = context
        self._template = template
        self._typed_parts = typed_parts
        # A copy that nothing reconfigures, so that threads can share it.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder().values()
        self._controls = [t.content for t in added if len(t.content) > 1 and (t.special or t.content[0] in "<[")]
        self._controls.sort(key=len, reverse=True)
        self._typed_control = re.compile("|".join(map(re.escape, self._controls)) or "(?!)")
        self._mark = secrets.token_hex(16)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Token ids, with the template's one placeholder for each media part."""
        self._check_length([part for message in messages for part in message.parts if isinstance(part, str)])
        conversation = [{"role": message.role, "content": self._content(message)} for message in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                conversation, chat_template=self._template, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise BadRequest(f"The model's chat template refuses these messages: {error}", "messages") from None
        return self._encode(text)

    def _check_length(self, texts: Sequence[str]) -> None:
        """Refuse texts that are far beyond the context, having read no more of them than it takes to know that."""
        text, least = "".join(texts), 0
        if len(text) <= max(self.context, _SLICE):
            return
        for start in range(0, len(text), _SLICE):
            (encoding,) = self._backend.encode_batch_fast([text[start : start + _SLICE]], add_special_tokens=False)
            least += len(encoding) - _TOKENS_PER_CUT
            self.check_tokens(least)

    def check_tokens(self, least: int) -> None:
        if least >= self.context:
            message = f"The prompt takes at least {least} tokens, and the model has room for {self.context}."
            raise ContextOverflow(message, "messages")

    def tokenize(self, text: str) -> list[int]:
        return self._encode(self._defuse(text))

    def split(self, text: str) -> list[list[Any]]:
        """[token, its own text] for each token. The texts join into `text`, whatever the tokenizer normalises."""
        items = []
        for piece in filter(None, self._defuse(text).split(self._mark)):
            encoding = self._backend.encode(piece, add_special_tokens=False)
            edges = pairwise([0, *(end for _, end in encoding.offsets[:-1]), len(piece)])
            items += [[token, piece[a:b]] for token, (a, b) in zip_longest(encoding.ids, edges)]
        return items

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=True)

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        parts: list[dict[str, str]] = []
        # Neighbouring texts are joined first, or a control token could be typed in two halves.
        for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
            if is_text:
                parts.append({"type": "text", "text": self._defuse("".join(map(str, run)))})
            else:
                parts += [{"type": type(part).__name__.lower()} for part in run]
        if self._typed_parts and any(part["type"] != "text" for part in parts):
            return parts
        return "".join(part["text"] for part in parts)

    def _defuse(self, text: str) -> str:
        """Mark a cut inside each control token. Tokenized in two pieces, it is ordinary text."""
        while self._typed_control.search(text):
            text = self._typed_control.sub(lambda found: found[0][0] + self._mark + found[0][1:], text)
        return text

    def _encode(self, text: str) -> list[int]:
        pieces = self._backend.encode_batch(text.split(self._mark), add_special_tokens=False)
        return [token for piece in pieces for token in piece.ids]
