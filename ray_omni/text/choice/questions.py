"""Has the model ask the user for the arguments that a call still lacks."""

from collections.abc import Sequence
from dataclasses import replace

from ray_omni.pipeline.protocol.request import Message
from ray_omni.text.chat.instructions import NOTHING_DONE, in_plain_words
from ray_omni.text.chat.json_schema import properties_of
from ray_omni.text.choice.review import Lack

#: The choice step can be wrong about what the user wants, so the note leaves the model free to answer otherwise.
_NOTE = "\n\n" + NOTHING_DONE + " If I want you to {action}, first ask me for {things}.]"
_MOST_LISTED_OPTIONS = 8


def with_question_about(lack: Lack, messages: Sequence[Message]) -> list[Message]:
    """The conversation, with a note at the end of the user's last message."""
    things = " and ".join(_thing(lack, key) for key in lack.keys)
    note = _NOTE.format(action=in_plain_words(lack.tool.name), things=things)
    return [*messages[:-1], replace(messages[-1], content=[*messages[-1].parts, note])]


def _thing(lack: Lack, key: str) -> str:
    schema = properties_of(lack.tool.parameters).get(key)
    options = schema.get("enum") if isinstance(schema, dict) else None
    if isinstance(options, list) and len(options) <= _MOST_LISTED_OPTIONS:
        return f"the {in_plain_words(key)} ({' or '.join(in_plain_words(str(option)) for option in options)})"
    return f"the {in_plain_words(key)}"
