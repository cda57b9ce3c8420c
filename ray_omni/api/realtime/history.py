"""A conversation's items as the messages that chat templates expect."""

from collections.abc import Iterator
from itertools import groupby

from ray_omni.api.realtime.items import CallItem, Item, ResultItem
from ray_omni.pipeline.protocol.request import Message, Part

#: Templates want a result after each call. Left out, a call that is still running would be made again.
_NO_RESULT = "(no result yet)"


def to_messages(items: list[Item]) -> list[Message]:
    """Join each run of items from one role, and put each call just before its result.

    Strict templates refuse two messages in a row from one role, and a result that does not follow its call.
    """
    messages: list[Message] = []
    for role, group in groupby(_with_results_for_calls(items), lambda item: item.role):
        run = list(group)
        results = [item for item in run if isinstance(item, ResultItem)]
        reasoning = "".join(item.reasoning for item in run)
        if not results:
            messages.append(Message(role, _joined(run), reasoning=reasoning))
            continue
        # The calls join the assistant's words before them, if there are any.
        follows_assistant = bool(messages) and messages[-1].role == "assistant"
        words = messages.pop() if follows_assistant else Message("assistant", ())
        calls = list(dict.fromkeys(result.call for result in results))
        messages.append(Message("assistant", words.content, tool_calls=calls, reasoning=words.reasoning + reasoning))
        messages += [Message("tool", result.parts[0], tool_call_id=result.call.id) for result in results]
    return messages


def _with_results_for_calls(items: list[Item]) -> Iterator[Item]:
    """Each result stands for its call too. So a call whose result came some turns later moves there."""
    answered = {item.call.id for item in items if isinstance(item, ResultItem)}
    for item in items:
        if not isinstance(item, CallItem):
            yield item
        elif item.call.id not in answered:
            yield ResultItem.of(item, _NO_RESULT)


def _joined(items: list[Item]) -> tuple[Part, ...]:
    parts: list[Part] = []
    for item in items:
        if parts and isinstance(parts[-1], str) and isinstance(item.parts[0], str):
            parts.append("\n")
        parts += item.parts
    return tuple(parts)
