"""An answer as it is written: its text, where it ends, and which of its tokens may be spoken."""

from collections.abc import Callable, Collection, Sequence

#: What a decoder gives for the bytes of a character that is not yet complete.
_UNFINISHED = "\ufffd"


class Answer:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stop_tokens: Collection[int],
        stop_strings: Sequence[str],
        limit: int,
        limit_reason: str = "length",
    ) -> None:
        self.finish: str | None = None
        #: [token, the text that it released], for every token.
        self.sampled: list[list] = []
        #: [token, its own text], for each token that is sure not to be or to overlap a stop.
        self.spoken: list[list] = []
        self._decode = decode
        self._stop_tokens = stop_tokens
        self._stop_strings = stop_strings
        self._limit = limit
        self._limit_reason = limit_reason
        self._tokens: list[int] = []
        self._ends: list[int] = []  # where each token's text ends
        self._text = ""
        self._settled = ""  # the text of the tokens before `_unsettled_from`
        self._context_from = self._unsettled_from = 0
        self._shown_end = self._spoken_end = 0

    def push(self, token: int) -> None:
        if token in self._stop_tokens:
            self.finish = "stop"
        else:
            self._append(token)
            if len(self._tokens) >= self._limit:
                self.finish = self._limit_reason
        text = self._text if self.finish else self._text.rstrip(_UNFINISHED)
        matches = [at for stop in self._stop_strings if (at := text.find(stop, self._shown_end)) >= 0]
        if matches:
            self.finish, safe = "stop", min(matches)
        else:
            safe = len(text) if self.finish else self._possible_stop(text)
        self.sampled.append([token, text[self._shown_end : safe]])
        self._shown_end = safe
        for index in range(len(self.spoken), len(self._tokens)):
            if self._stop_strings and self._ends[index] > safe:
                break
            end = min(self._ends[index], safe)
            self.spoken.append([self._tokens[index], text[self._spoken_end : end]])
            self._spoken_end = max(self._spoken_end, end)

    def _append(self, token: int) -> None:
        # A token's text can depend on the one before it, so decode from a little further back.
        self._tokens.append(token)
        known = self._decode(self._tokens[self._context_from : self._unsettled_from])
        fresh = self._decode(self._tokens[self._context_from :])[len(known) :]
        self._text = self._settled + fresh
        self._ends.append(len(self._text))
        if fresh and not fresh.endswith(_UNFINISHED):
            self._settled = self._text
            self._context_from, self._unsettled_from = self._unsettled_from, len(self._tokens)

    def _possible_stop(self, text: str) -> int:
        """Where a stop string may be beginning, or the end of the text."""
        if self._stop_strings:
            for start in range(self._shown_end, len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                    return start
        return len(text)
