"""Writes the grammar that holds an answer to its request's schema and tools, in llguidance's Lark."""

import re

from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.tools import Tool
from ray_omni.text.chat.answer_format import AnswerFormat, CallFormat
from ray_omni.text.chat.argument_grammars import ArgumentGrammars
from ray_omni.text.chat.lark import json_rule, literal

_TERMINALS = ["ANY: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
#: A model whose calls are bare JSON begins one in these ways, so its words may not.
_LIKE_A_BARE_CALL = r'/\s*\[?\s*\{\s*"(name|type"\s*:\s*"function)"(?s:.*)/'


def write_grammar(request: Request, form: AnswerFormat, only_strict: bool = False) -> str | None:
    """The grammar of any reasoning and then the answer. It is None if the answer is free.

    With `only_strict`, a tool takes any arguments unless it is strict or the call is forced.
    """
    calls = form.calls
    if request.schema is None and not calls:
        return None
    must_call = request.tool_choice not in ("auto", "none")
    rules = []
    # Each of these is one form that the answer may take.
    answers = []
    if calls:
        rules += _call_rules(request, calls, form.one_call, only_strict)
        allows_words_first = calls.opener and not (must_call or form.text_opener) and request.schema is None
        if allows_words_first:
            rules.append(f"lead[lazy]: ANY {literal(calls.opener)}")
            answers.append("lead calls")
        else:
            answers.append(f"{literal(calls.opener)} calls")
    if not must_call:
        answers.append(f"{literal(form.text_opener)} {_text(request, calls, rules)}")

    reasoning = ""
    if form.reasoning:
        opener, closer = map(literal, form.reasoning)
        rules += [f"opening[lazy]: SPACE? {opener}", f"thought[lazy]: ANY {closer}"]
        reasoning = "thought SPACE?" if form.starts_reasoning else "(opening thought SPACE?)?"
    return "\n".join([f"start: {reasoning} answer", "answer: " + " | ".join(answers), *rules, *_TERMINALS])


def without_calls(calls: CallFormat) -> str | None:
    """A grammar for any answer that opens no call."""
    words = f"WORDS: ANY & ~(ANY {literal(calls.opener)} ANY)"
    return "\n".join(["start: WORDS", words, *_TERMINALS]) if calls.opener else None


def _text(request: Request, calls: CallFormat | None, rules: list[str]) -> str:
    """An answer that is no call. It adds what it needs to `rules`."""
    if request.schema is not None:
        return json_rule(request.schema)
    assert calls
    call = f"(ANY {literal(calls.opener)} ANY)" if calls.opener else _LIKE_A_BARE_CALL
    rules.append(f"WORDS: ANY & ~{call}")
    return "WORDS"


def _call_rules(request: Request, calls: CallFormat, one_call: bool, only_strict: bool) -> list[str]:
    """The rules for `calls`, which follows the opener."""
    choice = request.tool_choice
    arguments = ArgumentGrammars(calls.syntax)
    # The quote before a name belongs to the name's lexeme.
    quote = '"' if calls.start.endswith('"') else ""
    options = []
    for tool in [choice] if isinstance(choice, Tool) else request.tools:
        is_strict = tool.strict or choice != "auto"
        own = arguments.of(tool, is_strict) if is_strict or not only_strict else arguments.of_any()
        options.append(f"{literal(quote + tool.name + calls.after_name)} {own}")

    start = calls.start.removeprefix(calls.opener).removesuffix(quote)
    lexemes = [start]
    if not calls.opener and request.schema is not None:
        # Bare JSON is cut into JSON's own lexemes, or a longer one would shut out an answer that begins the same way.
        lexemes = re.findall(r'"[^"]*"|[:,] ?|[^"]', start)
    further_calls = ""
    if calls.between is not None and not one_call:
        further_calls = f"({literal(calls.between.removesuffix(quote))} call)*"
    return [
        f"calls: {' '.join(map(literal, lexemes))} call {further_calls} {literal(calls.end)}",
        "call: " + " | ".join(options),
        *arguments.rules,
    ]
