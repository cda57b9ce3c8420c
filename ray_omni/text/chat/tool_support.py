"""What a model's chat template can do with tools, and how the rest is made up for."""

import json
from typing import Any

from ray_omni.text.chat import instructions
from ray_omni.text.chat.call_format import Render, learn_call_format, puts_words_last, shows_calls, shows_tools
from ray_omni.text.chat.instructions import Turn
from ray_omni.text.chat.known_formats import format_without_template, known_format


class ToolSupport:
    def __init__(self, render: Render, template: str, control_tokens: str) -> None:
        own = known_format(template + control_tokens) or learn_call_format(render)
        #: Whether the model was trained to choose and write calls in the course of a chat.
        self.is_native = own is not None
        self.calls = own or format_without_template(template)
        self._shows_tools = self.is_native and shows_tools(render)
        self._takes_objects = shows_calls(render, as_json_text=False)
        self._takes_json_text = shows_calls(render, as_json_text=True)
        self._puts_words_last = puts_words_last(render)

    def adapt(self, turns: list[Turn], tools: list[Any], is_forced: bool) -> tuple[list[Turn], list[Any], list[str]]:
        """The turns and the tools to give the template, and any notes for the system prompt."""
        if self.is_native:
            turns = [piece for turn in turns for piece in self._with_calls_shown(turn)]
        elif is_forced:
            turns = instructions.with_calls_and_results_as_text(turns, self.calls)
        else:
            # The choice step makes this model's calls. Here it only talks, and is shown no function's name or markup.
            notes = [instructions.abilities(tools)] if tools else []
            return instructions.with_outcomes_only(turns), [], notes
        if tools and not self._shows_tools:
            return turns, [], [instructions.tool_instructions(tools, self.calls)]
        return turns, tools, []

    def _with_calls_shown(self, turn: Turn) -> list[Turn]:
        if not turn.get("tool_calls"):
            return [turn]
        if self._puts_words_last and turn["content"]:
            return [{"role": "assistant", "content": turn["content"]}, turn | {"content": ""}]
        if self._takes_objects:
            return [turn]
        if self._takes_json_text:
            return [turn | {"tool_calls": list(map(_with_json_text, turn["tool_calls"]))}]
        return [instructions.with_calls_as_text(turn, self.calls)]


def _with_json_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
