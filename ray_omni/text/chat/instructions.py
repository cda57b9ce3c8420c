"""Puts into words what a chat template has no place for: tools, calls and results, names, and the answer's schema."""

import json
from collections.abc import Collection
from itertools import groupby
from typing import Any

import regex

from ray_omni.text.chat.answer_format import CallFormat, Literals
from ray_omni.text.chat.literals import write_literals

_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>{functions}</tools>

To call one, write its name and its arguments like this, and then wait for the result:
{example}
If no function is needed, just answer."""
_ABILITIES = "You are able to: {abilities}. Never guess at a result, and never say that something is done before it is."
_OUTCOMES = "[This has just been done:"
NOTHING_DONE = "[Nothing has been done yet."
#: A model may go on to write a note of its own, with a result that it has made up. Its answer ends there.
NOTE_OPENINGS = tuple(" ".join(note.split()[:2]) for note in (_OUTCOMES, NOTHING_DONE))
_AFTER_OUTCOMES = "\nTell me the outcome in plain words.]"

Turn = dict[str, Any]


def tool_instructions(tools: list[dict[str, Any]], calls: CallFormat) -> str:
    functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    example = _written([{"name": "NAME", "arguments": {"KEY": "VALUE"}}], calls)
    return _TOOL_INSTRUCTIONS.format(functions=functions, example=example)


def abilities(tools: list[dict[str, Any]]) -> str:
    """Without this, a model that is shown no tools would tell the user that it cannot do what they do."""
    return _ABILITIES.format(abilities=", ".join(in_plain_words(tool["function"]["name"]) for tool in tools))


def in_plain_words(identifier: str) -> str:
    """`get_price` and `getPrice` both become "get price"."""
    return " ".join(regex.split(r"[_.:/-]+|(?<=\p{Ll})(?=\p{Lu})", identifier)).lower().strip()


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


def with_calls_and_results_as_text(conversation: list[Turn], calls: CallFormat) -> list[Turn]:
    turns: list[Turn] = []
    for is_result, run in groupby(conversation, lambda turn: turn["role"] == "tool"):
        if is_result:
            # In plain words, since a small model repeats any tags that it is shown.
            pieces = []
            for turn in run:
                pieces += ["\n", f"The function {turn['name']} returned: ", turn["content"]]
            turns.append({"role": "user", "content": _joined(*pieces[1:])})
        else:
            turns += (with_calls_as_text(turn, calls) for turn in run)
    return turns


def with_outcomes_only(conversation: list[Turn]) -> list[Turn]:
    """For a model that may call nothing now, and would imitate any call or function's name that it was shown."""
    calls = {call["id"]: call["function"] for turn in conversation for call in turn.get("tool_calls", ())}
    turns: list[Turn] = []
    for is_result, run in groupby(conversation, lambda turn: turn["role"] == "tool"):
        if not is_result:
            spoken = [turn for turn in run if turn["content"] or not turn.get("tool_calls")]
            turns += ({key: value for key, value in turn.items() if key != "tool_calls"} for turn in spoken)
            continue
        pieces = [_OUTCOMES]
        for turn in run:
            arguments = calls.get(turn["tool_call_id"], {}).get("arguments", {})
            pieces += [f"\n- {_action(turn['name'], arguments)}. Result: ", turn["content"]]
        note = _joined(*pieces, _AFTER_OUTCOMES)
        # Strict templates refuse two user turns in a row.
        if turns and turns[-1]["role"] == "user":
            turns[-1] = turns[-1] | {"content": _joined(turns[-1]["content"], "\n\n", note)}
        else:
            turns.append({"role": "user", "content": note})
    return turns


def with_instructions(turns: list[Turn], instructions: str, has_system_role: bool) -> list[Turn]:
    first = turns[0]
    if first["role"] == "system":
        return [first | {"content": _joined(first["content"], "\n\n", instructions)}, *turns[1:]]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *turns]
    return [first | {"content": _joined(instructions, "\n\n", first["content"])}, *turns[1:]]


def with_calls_as_text(turn: Turn, calls: CallFormat) -> Turn:
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    if not functions:
        return turn
    name = {"name": turn["name"]} if "name" in turn else {}
    separator = "\n" if turn["content"] else ""
    return {"role": turn["role"], "content": _joined(turn["content"], separator, _written(functions, calls)), **name}


def _written(functions: list[dict[str, Any]], calls: CallFormat) -> str:
    """Calls as the model writes them. A format with tags is always written by its own template."""

    def arguments(values: dict[str, Any]) -> str:
        if isinstance(calls.syntax, Literals):
            return write_literals(values, calls.syntax)
        return json.dumps(values, ensure_ascii=False)

    each = [function["name"] + calls.after_name + arguments(function["arguments"]) for function in functions]
    return calls.start + (calls.between or calls.end + calls.start).join(each) + calls.end


def _action(name: str, arguments: dict[str, Any]) -> str:
    values = [f"{in_plain_words(key)}: {value}" for key, value in arguments.items()]
    return in_plain_words(name).capitalize() + (f" ({', '.join(values)})" if values else "")


def _joined(*contents: Any) -> Any:
    """Join contents, each of which is a string or a list of typed parts."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    parts: list[dict[str, str]] = []
    for content in contents:
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
