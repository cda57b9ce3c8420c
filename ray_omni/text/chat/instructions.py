"""Puts into words what a chat template has no place for: tools, calls and results, names, and the answer's schema."""

import json
from collections.abc import Collection
from itertools import groupby
from typing import Any

from ray_omni.text.chat.answer_format import CallFormat

#: The format that the most models have seen in training.
CALLS = CallFormat(
    start='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    end="}\n</tool_call>",
)
_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write its name and its arguments like this, and then wait for the result:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": VALUE}}}}
</tool_call>
If no function is needed, just answer."""

Turn = dict[str, Any]


def tool_instructions(tools: list[dict[str, Any]]) -> str:
    return _INSTRUCTIONS.format(functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))


def schema_instructions(schema: Any) -> str:
    """A grammar gives an answer its shape, but only this tells the model what the fields mean."""
    return f"Write your answer as JSON that follows this schema: {json.dumps(schema, ensure_ascii=False)}"


def with_names_as_text(conversation: list[Turn], template_roles: Collection[str]) -> tuple[list[Turn], list[str]]:
    """Begin each turn with its speaker's name, but for the roles whose names the template writes.

    A model would imitate a name that began all its own turns. So a lone assistant's name is given back as a note, for
    the system prompt.
    """
    skipped = {"tool", *template_roles}
    notes = []
    assistants = {turn.get("name") for turn in conversation if turn["role"] == "assistant"}
    if len(assistants) == 1 and "assistant" not in skipped:
        skipped.add("assistant")
        notes = [f"Your name is {name}." for name in assistants if name]
    turns = []
    for turn in conversation:
        is_labelled = turn.get("name") and turn["role"] not in skipped
        turns.append(turn | {"content": _joined(f"{turn['name']}: ", turn["content"])} if is_labelled else turn)
    return turns, notes


def with_calls_as_text(conversation: list[Turn]) -> list[Turn]:
    turns: list[Turn] = []
    for is_result, run in groupby(conversation, lambda turn: turn["role"] == "tool"):
        if is_result:
            # In plain words, since a small model repeats any tags that it is shown.
            pieces = []
            for turn in run:
                pieces += ["\n", f"The function {turn['name']} returned: ", turn["content"]]
            turns.append({"role": "user", "content": _joined(*pieces[1:])})
        else:
            turns += map(_as_text, run)
    return turns


def with_results_only(conversation: list[Turn]) -> list[Turn]:
    """For a model that may call nothing now, and would imitate any call that it was shown."""
    calls = {call["id"]: call["function"] for turn in conversation for call in turn.get("tool_calls", ())}
    turns: list[Turn] = []
    for turn in conversation:
        role = turn["role"]
        content = turn["content"]
        if role == "tool":
            given = json.dumps(calls.get(turn["tool_call_id"], {}).get("arguments", {}), ensure_ascii=False)
            role = "user"
            content = _joined(f"The function {turn['name']}, given {given}, returned: ", content)
            # Strict templates refuse two user turns in a row.
            if turns and turns[-1]["role"] == role:
                content = _joined(turns.pop()["content"], "\n", content)
        if content or not turn.get("tool_calls"):
            kept_keys = ["reasoning_content"] if turn["role"] == "tool" else ["reasoning_content", "name"]
            kept = {key: turn[key] for key in kept_keys if key in turn}
            turns.append({"role": role, "content": content, **kept})
    return turns


def with_instructions(turns: list[Turn], instructions: str, has_system_role: bool) -> list[Turn]:
    first = turns[0]
    if first["role"] == "system":
        return [first | {"content": _joined(first["content"], "\n\n", instructions)}, *turns[1:]]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *turns]
    return [first | {"content": _joined(instructions, "\n\n", first["content"])}, *turns[1:]]


def _as_text(turn: Turn) -> Turn:
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    if not functions:
        return turn
    calls = [own["name"] + CALLS.after_name + json.dumps(own["arguments"], ensure_ascii=False) for own in functions]
    written = CALLS.start + str(CALLS.between).join(calls) + CALLS.end
    name = {"name": turn["name"]} if "name" in turn else {}
    separator = "\n" if turn["content"] else ""
    return {"role": turn["role"], "content": _joined(turn["content"], separator, written), **name}


def _joined(*contents: Any) -> Any:
    """Join contents, each of which is a string or a list of typed parts."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    parts: list[dict[str, str]] = []
    for content in contents:
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
