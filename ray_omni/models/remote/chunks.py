"""Turns the chunks of a streamed chat completion into the items of an answer."""

from typing import Any

from ray_omni.pipeline.protocol.events import FinishReason
from ray_omni.pipeline.protocol.graph import Usage
from ray_omni.text.chat.answer_format import AnswerFormat
from ray_omni.text.chat.answer_parser import AnswerParser

#: An endpoint tells no token ids.
_UNKNOWN_TOKEN = -1


class ChunkReader:
    def __init__(self) -> None:
        self.usage = Usage(0, 0, 0)
        #: It is None until the endpoint has said why the answer ends.
        self.finish: FinishReason | None = None
        # An endpoint that has no parser for its model's reasoning leaves that in the text, where it would be spoken.
        self._parser = AnswerParser(AnswerFormat(reasoning=("<think>", "</think>")))
        #: The name of each call so far.
        self._names: list[str] = []
        #: The endpoint's own index and id for the last of them.
        self._last_call: tuple[Any, Any] = (None, None)

    def read(self, chunk: dict[str, Any]) -> list[Any]:
        if usage := chunk.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.usage = Usage(usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0, cached or 0)
        if not chunk.get("choices") or self.finish:
            return []
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {}
        reason = choice.get("finish_reason")

        items: list[Any] = []
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            items.append([None, "", {"reasoning": reasoning}])
        for piece in self._parser.feed(delta.get("content") or delta.get("refusal") or "", is_last=bool(reason)):
            if piece.kind == "text":
                items.append([None, piece.text])
            elif piece.kind == "reasoning":
                items.append([None, "", {"reasoning": piece.text}])
        items += map(self._call_item, delta.get("tool_calls") or ())
        items += map(_logprob_item, (choice.get("logprobs") or {}).get("content") or ())
        if reason in ("length", "content_filter"):
            self.finish = "length"
        elif reason:
            self.finish = "tool_calls" if self._names else "stop"
        return items

    def _call_item(self, call: dict[str, Any]) -> list[Any]:
        function = call.get("function") or {}
        index, call_id = self._last_call
        # Some endpoints give every call the index 0, and tell them apart only by their ids.
        is_new = not self._names or call.get("index") != index or call.get("id") not in (None, "", call_id)
        if is_new:
            self._names.append(function["name"])
            self._last_call = (call.get("index"), call.get("id"))
        return [None, "", {"calls": [[len(self._names) - 1, self._names[-1], function.get("arguments") or ""]]}]


def _logprob_item(entry: dict[str, Any]) -> list[Any]:
    rows = [
        [_UNKNOWN_TOKEN, bytes(own.get("bytes") or own["token"].encode()), own["logprob"]]
        for own in (entry, *(entry.get("top_logprobs") or ()))
    ]
    return [None, "", {"logprobs": rows}]
