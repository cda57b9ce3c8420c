"""An answer as it is written: its text, where it ends, and which of its tokens may be spoken."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ray_omni.stages.answer_format import AnswerFormat
from ray_omni.stages.answer_parser import AnswerParser, AnswerPiece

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
        #: [token, its own text], for each token that is sure to be text, and not to be or to overlap a stop.
        self.spoken: list[list] = []
        #: Where each of those is among the tokens.
        self.spoken_indices: list[int] = []
        #: How many tokens are known to be spoken or not.
        self.judged = 0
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
        self._ends: list[int] = []  # where each token ends in `_written`
        self._written = self._text = ""
        self._settled = ""  # what the tokens before `_unsettled_from` wrote
        self._context_from = self._unsettled_from = self._fed = 0
        #: For each parsed character: whether it is spoken, and how long the text is before it.
        self._is_spoken, self._text_before = bytearray(), [0]
        self._shown_end = self._spoken_end = 0

    def push(self, token: int, **extras: Any) -> None:
        if token in self._stop_tokens:
            self.finish = "stop"
        else:
            self._append(token)
            if len(self._tokens) >= self._limit:
                self.finish = self._limit_reason
        fresh = (self._written if self.finish else self._written.rstrip(_UNFINISHED))[self._fed :]
        self._fed += len(fresh)
        for piece in self._parser.feed(fresh, is_last=bool(self.finish)):
            self._record(piece, extras)
        if self._form.one_call and self._parser.whole_calls:
            self.finish = "stop"
        text = self._text
        matches = [at for stop in self._stop_strings if (at := text.find(stop, self._shown_end)) >= 0]
        if matches:
            self.finish, safe = "stop", min(matches)
        else:
            safe = len(text) if self.finish else self._possible_stop(text)
        if self.finish == "stop" and self.calls:
            self.finish = "tool_calls"
        self.sampled.append([token, text[self._shown_end : safe], *([extras] if extras else [])])
        self._shown_end = safe
        while self.judged < len(self._tokens) and self._judge(self.judged):
            self.judged += 1
        if self._owes_pause and self.calls and self.spoken:
            self._owes_pause = False
            self.spoken.append([None, "\n\n"])

    def _append(self, token: int) -> None:
        # A token's text can depend on the one before it, so decode from a little further back.
        self._tokens.append(token)
        known = self._decode(self._tokens[self._context_from : self._unsettled_from])
        fresh = self._decode(self._tokens[self._context_from :])[len(known) :]
        self._written = self._settled + fresh
        self._ends.append(len(self._written))
        if fresh and not fresh.endswith(_UNFINISHED):
            self._settled = self._written
            self._context_from, self._unsettled_from = self._unsettled_from, len(self._tokens)

    def _record(self, piece: AnswerPiece, extras: dict[str, Any]) -> None:
        before = len(self._text)
        if piece.kind in ("text", "unspoken"):
            self._text += piece.text
        elif piece.kind == "reasoning":
            extras["reasoning"] = extras.get("reasoning", "") + piece.text
        elif piece.kind != "markup":
            self.calls += [piece.text] * (piece.kind == "name")
            arguments = piece.text * (piece.kind == "arguments")
            extras.setdefault("calls", []).append([len(self.calls) - 1, self.calls[-1], arguments])
        self._is_spoken += bytes([piece.kind == "text"]) * piece.size
        self._text_before += [min(before + n, len(self._text)) for n in range(1, piece.size + 1)]

    def _judge(self, index: int) -> bool:
        """Add the token to `spoken` if it belongs there. False if that is not known yet."""
        end, parsed = self._ends[index], len(self._is_spoken)
        if 0 < end <= parsed:
            # A token that adds no character goes with the one that it ends in.
            is_spoken = any(self._is_spoken[min(self._ends[index - 1] if index else 0, end - 1) : end])
        elif self._parser.is_at_text and not (self._stop_strings and end):
            is_spoken = True  # Part of a character, which the talker need not wait for.
        elif end:
            return False
        else:
            is_spoken = False
        end = min(end, parsed)
        if is_spoken:
            if self._text_before[end] > self._shown_end:
                return False
            own = [self._text[self._text_before[n]] for n in range(self._spoken_end, end) if self._is_spoken[n]]
            self.spoken.append([self._tokens[index], "".join(own)])
            self.spoken_indices.append(index)
        self._spoken_end = max(self._spoken_end, end)
        return True

    def _possible_stop(self, text: str) -> int:
        """Where a stop string may be beginning, or the end of the text."""
        if self._stop_strings:
            for start in range(self._shown_end, len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                    return start
        return len(text)
