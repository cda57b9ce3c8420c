"""An answer as it is written: its text, where it ends, and which of its tokens may be spoken."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ray_omni.text.chat.answer_format import AnswerFormat
from ray_omni.text.chat.answer_parser import AnswerParser, AnswerPiece

#: What a decoder gives for the bytes of a character that is not yet complete.
_UNFINISHED = "\ufffd"


class Answer:
    """Tokens decode to the *written* answer. Its *text* is that without reasoning, calls and their markup."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stop_tokens: Collection[int],
        stop_strings: Sequence[str],
        limit: int,
        limit_reason: str = "length",
        form: AnswerFormat | None = None,
    ) -> None:
        self.finish: str | None = None
        #: An item of the `ANSWER` stream for every token.
        self.sampled: list[list] = []
        #: An item of the `SPEECH_TEXT` stream for each token that is sure to be text, and to be no part of a stop.
        self.spoken: list[list] = []
        #: Where each of those is among the tokens.
        self.spoken_indices: list[int] = []
        #: How many tokens are known to be spoken or not.
        self.judged = 0
        #: The name of each tool that has been called.
        self.calls: list[str] = []
        self._decode = decode
        self._stop_tokens = stop_tokens
        self._stop_strings = stop_strings
        self._limit = limit
        self._limit_reason = limit_reason
        self._form = form or AnswerFormat()
        self._parser = AnswerParser(self._form)
        self._owes_pause = self._form.pauses_at_calls
        self._tokens: list[int] = []
        self._written = ""
        self._text = ""
        #: Where each token ends in `_written`.
        self._ends: list[int] = []
        #: The first token whose characters may still change, because they end in an unfinished one.
        self._unsettled_from = 0
        #: What the tokens before that one wrote.
        self._settled = ""
        #: The earlier token from which decoding starts.
        self._context_from = 0
        #: How much of `_written` the parser has been given.
        self._fed = 0
        #: For each character of `_written` that the parser has placed, whether it is spoken.
        self._is_spoken = bytearray()
        #: For each of those characters, and for their end, how long `_text` is before it.
        self._text_before = [0]
        #: How much of `_text` the caller has been sent.
        self._shown_end = 0
        #: How much of `_written` has been judged for speaking.
        self._spoken_end = 0

    def push(self, token: int, **extras: Any) -> None:
        """Add a token. `extras` go into its item of `sampled`, as do the reasoning and the calls that it completes."""
        if token in self._stop_tokens:
            self.finish = "stop"
        else:
            self._append(token)
            if len(self._tokens) >= self._limit:
                self.finish = self._limit_reason
        self._parse(extras)

        shown_end = self._safe_end()
        if self.finish == "stop" and self.calls:
            self.finish = "tool_calls"
        item = [token, self._text[self._shown_end : shown_end]]
        self.sampled.append([*item, extras] if extras else item)
        self._shown_end = shown_end

        while self.judged < len(self._tokens) and self._judge(self.judged):
            self.judged += 1
        if self._owes_pause and self.calls and self.spoken:
            # A blank line makes the voice say the words before a call now, and not wait for the answer's end.
            self._owes_pause = False
            self.spoken.append([None, "\n\n"])

    def _parse(self, extras: dict[str, Any]) -> None:
        """Give the parser the characters that are new and whole."""
        whole = self._written if self.finish else self._written.rstrip(_UNFINISHED)
        fresh = whole[self._fed :]
        self._fed += len(fresh)
        for piece in self._parser.feed(fresh, is_last=bool(self.finish)):
            self._record(piece, extras)
        if self._form.one_call and self._parser.whole_calls:
            self.finish = "stop"

    def _safe_end(self) -> int:
        """How much of the text is sure to come before any stop string. Finding one ends the answer."""
        starts = [self._text.find(stop, self._shown_end) for stop in self._stop_strings]
        if matches := [start for start in starts if start >= 0]:
            self.finish = "stop"
            return min(matches)
        return len(self._text) if self.finish else self._possible_stop(self._text)

    def _append(self, token: int) -> None:
        # A token's text can depend on the one before it, so decode from a little further back.
        self._tokens.append(token)
        known = self._decode(self._tokens[self._context_from : self._unsettled_from])
        fresh = self._decode(self._tokens[self._context_from :])[len(known) :]
        self._written = self._settled + fresh
        self._ends.append(len(self._written))
        if fresh and not fresh.endswith(_UNFINISHED):
            self._settled = self._written
            self._context_from = self._unsettled_from
            self._unsettled_from = len(self._tokens)

    def _record(self, piece: AnswerPiece, extras: dict[str, Any]) -> None:
        before = len(self._text)
        if piece.kind == "text":
            self._text += piece.text
        elif piece.kind == "reasoning":
            extras["reasoning"] = extras.get("reasoning", "") + piece.text
        elif piece.kind != "markup":
            if piece.kind == "name":
                self.calls.append(piece.text)
            arguments = piece.text if piece.kind == "arguments" else ""
            extras.setdefault("calls", []).append([len(self.calls) - 1, self.calls[-1], arguments])
        self._is_spoken += bytes([piece.kind == "text"]) * piece.size
        self._text_before += [min(before + count, len(self._text)) for count in range(1, piece.size + 1)]

    def _judge(self, index: int) -> bool:
        """Add a token to `spoken` if it belongs there. Returns False if that is not known yet."""
        is_spoken = self._is_token_spoken(index)
        if is_spoken is None:
            return False
        end = min(self._ends[index], len(self._is_spoken))
        if is_spoken:
            if self._text_before[end] > self._shown_end:
                return False  # The token may yet turn out to overlap a stop string.
            places = [self._text_before[at] for at in range(self._spoken_end, end) if self._is_spoken[at]]
            self.spoken.append([self._tokens[index], "".join(self._text[place] for place in places)])
            self.spoken_indices.append(index)
        self._spoken_end = max(self._spoken_end, end)
        return True

    def _is_token_spoken(self, index: int) -> bool | None:
        """Whether a token wrote any spoken text. It is None while the parser has not placed its characters."""
        start = self._ends[index - 1] if index else 0
        end = self._ends[index]
        if end == 0:  # Nothing has been written yet.
            return self._parser.is_at_text
        if end <= len(self._is_spoken):
            # A token that adds no character goes with the one that it ends in.
            return any(self._is_spoken[min(start, end - 1) : end])
        if self._parser.is_at_text and not self._stop_strings:
            return True  # It ends in a part of a character, which the talker need not wait for.
        return None

    def _possible_stop(self, text: str) -> int:
        """Where a stop string may be beginning, or the end of the text."""
        if self._stop_strings:
            for start in range(self._shown_end, len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                    return start
        return len(text)
