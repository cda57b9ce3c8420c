"""Finds the part of a user's message that the turn's calls have not served.

Asked two things at once, a small model often calls a tool for one, and then takes the other for done. It does call
the second tool if that request is put to it again, by itself.
"""

from collections.abc import Sequence

import regex

from ray_omni.pipeline.protocol.request import Message
from ray_omni.text.choice.grounding import Evidence

_OPENS_REQUEST = r"(?:wh(?:at|en|ere|ich|o)|how|is|are|can|could|do|does|will|would|tell|also|please)\b"
_BETWEEN_REQUESTS = regex.compile(rf",? and (?={_OPENS_REQUEST})|(?<=[?？]) ", regex.IGNORECASE)


def unserved_request(messages: Sequence[Message]) -> str | None:
    """After the turn's first results: the first request of the user's message that gave no call any argument."""
    user_turns = [index for index, message in enumerate(messages) if message.role == "user"]
    if not user_turns or messages[-1].role != "tool":
        return None
    question, *since = messages[user_turns[-1] :]
    calls = [call for message in since for call in message.tool_calls]
    requests = _BETWEEN_REQUESTS.split(" ".join(part for part in question.parts if isinstance(part, str)).strip())
    if len(calls) >= len(requests):
        return None
    values = [value for call in calls for value in call.parsed_arguments().values() if isinstance(value, str | int)]
    for request in requests:
        evidence = Evidence([Message("user", request)])
        if not any(evidence.supports(value, {}, "") for value in values if not isinstance(value, bool)):
            return request
    return None
