"""A model's tokenizer and chat template, applied so that text typed by a user stays text."""

import hashlib
import inspect
import json
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise, zip_longest
from typing import Any

from tokenizers import Tokenizer

from ray_omni.common.errors import BadRequest, ContextOverflow, quoted
from ray_omni.pipeline.protocol.request import Message, Part, Request
from ray_omni.pipeline.protocol.tools import Tool, ToolCall
from ray_omni.text.chat import grammars, instructions
from ray_omni.text.chat.answer_format import AnswerFormat, Tags
from ray_omni.text.chat.argument_grammars import value_kinds
from ray_omni.text.chat.grammar import TokenTable
from ray_omni.text.chat.known_formats import REASONING_CHANNEL, TEXT_CHANNEL
from ray_omni.text.chat.tool_support import ToolSupport

#: Tokenizing takes hundreds of bytes for each character, so a long text is first counted in slices of this many.
_SLICE = 32_768
#: More tokens than a cut between two slices can add.
_TOKENS_PER_CUT = 32
_REASONING_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]


class ChatFormat:
    def __init__(self, tokenizer: Any, template: str, context: int, *, typed_parts: bool) -> None:
        """With `typed_parts` the template takes a list of parts for each message, and otherwise a string."""
        self.tokenizer = tokenizer
        self.context = context
        self._template = template
        self._typed_parts = typed_parts
        # A copy that nothing reconfigures, so that threads can share it.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        controls = sorted((token.content for token in added.values() if _is_control(token)), key=len, reverse=True)
        #: Finds a control token in a user's text. With no control tokens, it matches nothing.
        self._typed_control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        #: A text that no user can guess. It marks where a text is cut before it is tokenized.
        self._mark = secrets.token_hex(16)
        known = template + "".join(controls)
        self._reasoning = next((pair for pair in _REASONING_MARKERS if pair[1] in known), None)
        self._text_opener = ""
        if TEXT_CHANNEL in template:
            self._reasoning = REASONING_CHANNEL
            self._text_opener = TEXT_CHANNEL
        self._tools = ToolSupport(self._render, template, "".join(controls))
        self.calls = self._tools.calls
        # Special tokens are left out of an answer, but for those that its parser must see.
        markup = f"{self._reasoning}{self._text_opener}{self.calls}"
        self._hidden = {number for number, token in added.items() if token.special and token.content not in markup}
        self._vocabularies: dict[frozenset[int], TokenTable] = {}

    def prompt(self, messages: Sequence[Message], request: Request | None = None) -> list[int]:
        """Token ids, with the template's one placeholder for each media part. `request` adds tools and variables."""
        tools = [_described(tool) for tool in request.tools] if request and request.tool_choice != "none" else []
        variables = request.chat_template_kwargs if request else {}
        self._check_variables(variables)
        schema = request.schema if request else None
        self._check_length([*_texts_in(messages), json.dumps([tools, schema], ensure_ascii=False)])
        is_forced = request is not None and request.tool_choice not in ("auto", "none")
        conversation, tools = self._for_template(messages, self._escaped(tools), self._escaped(schema), is_forced)
        return self._encode_turns(conversation, tools, **self._escaped(variables))

    def open_ended_prompt(self, question: Sequence[Part], beginning: str) -> list[int]:
        """Token ids for a question and the beginning of its answer, which the model is to go on with."""
        self._check_length([beginning])
        turn = {"role": "user", "content": self._content(Message("user", question))}
        return self._encode_turns([turn], [], enable_thinking=False) + self.tokenize(beginning)

    def needs_choice_step(self, request: Request) -> bool:
        """Whether the model must be asked, before it answers, if it wants to call a tool."""
        return bool(request.tools) and request.tool_choice == "auto" and not self._tools.is_native

    def _encode_turns(self, conversation: list[Any], tools: list[Any], /, **variables: Any) -> list[int]:
        try:
            text = self._render(conversation, tools, True, **variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            message = f"The model's chat template refuses these messages: {str(error).replace(self._mark, '')[:300]}"
            raise BadRequest(message, "messages") from None
        self._check_length([text.replace(self._mark, "")])
        return self._encode(text)

    def _for_template(
        self, messages: Sequence[Message], tools: list[Any], schema: Any, is_forced: bool
    ) -> tuple[list[Any], list[Any]]:
        """The conversation and the tools to give the template. Whatever it has no place for is put into words."""
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        conversation = [self._turn(message, names) for message in messages]
        notes: list[str] = []
        if any(message.name for message in messages):
            conversation, notes = instructions.with_names_as_text(conversation, self._roles_with_names)
        conversation, tools, tool_notes = self._tools.adapt(conversation, tools, is_forced)
        notes += tool_notes
        if schema is not None:
            notes.append(instructions.schema_instructions(schema))
        if notes:
            conversation = instructions.with_instructions(conversation, "\n\n".join(notes), self._has_system_role)
        return conversation, tools

    def answer_format(self, request: Request, prompt: Sequence[int]) -> AnswerFormat:
        ending = self._backend.decode(list(prompt[-16:]), skip_special_tokens=False).rstrip()
        # A template that closes the reasoning by itself has turned it off. With channels, every prompt ends that way.
        is_off = self._reasoning and ending.endswith(self._reasoning[1]) and not self._text_opener
        reasoning = None if is_off else self._reasoning
        may_call = bool(request.tools) and request.tool_choice != "none" and not self.needs_choice_step(request)
        has_calls = any(message.tool_calls for message in request.messages)
        sees_notes = not self._tools.is_native and (has_calls or bool(request.tools))
        is_tagged = isinstance(self.calls.syntax, Tags)
        form = AnswerFormat(
            reasoning,
            starts_reasoning=bool(reasoning and ending.endswith(reasoning[0])),
            text_opener=self._text_opener,
            begins_with_space=self._writes_space_first,
            calls=self.calls if may_call else None,
            one_call=isinstance(request.tool_choice, Tool) or not request.parallel_tool_calls,
            value_kinds={tool.name: value_kinds(tool) for tool in request.tools if is_tagged},
            is_json=request.schema is not None,
            stop_strings=instructions.NOTE_OPENINGS if sees_notes else (),
        )
        grammar = grammars.write_grammar(request, form)
        # Earlier calls would lead the model to write another.
        if self._tools.is_native and has_calls and not grammar:
            grammar = grammars.without_calls(self.calls)
        return replace(form, grammar=grammar)

    def vocabulary(self, eos_tokens: Collection[int]) -> TokenTable:
        key = frozenset(eos_tokens)
        if key not in self._vocabularies:
            self._vocabularies[key] = TokenTable(self._backend, self._hidden, key)
        return self._vocabularies[key]

    def _render(self, conversation: list[Any], tools: list[Any], opens_turn: bool, /, **variables: Any) -> str:
        options = {"chat_template": self._template, "tokenize": False, "add_generation_prompt": opens_turn}
        return self.tokenizer.apply_chat_template(conversation, tools or None, **options, **variables)

    @cached_property
    def _has_system_role(self) -> bool:
        with suppress(Exception):
            turns = [{"role": "system", "content": "RULES"}, {"role": "user", "content": "Hello"}]
            return "RULES" in self._render(turns, [], True)
        return False

    @cached_property
    def _writes_space_first(self) -> bool:
        with suppress(Exception):
            question = [{"role": "user", "content": "Hello"}]
            answered = self._render([*question, {"role": "assistant", "content": "WORDS"}], [], False)
            return answered.startswith(self._render(question, [], True) + " WORDS")
        return False

    @cached_property
    def _roles_with_names(self) -> set[str]:
        """The roles for which the template writes a message's `name` by itself."""
        found = set()
        for roles in (["system", "user"], ["user", "assistant", "user"]):
            with suppress(Exception):
                turns = [{"role": role, "content": "Hello", "name": f"NAME_{role}"} for role in roles]
                text = self._render(turns, [], True)
                found |= {role for role in roles if f"NAME_{role}" in text}
        return found

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        for name in variables:
            is_argument = name in inspect.signature(self.tokenizer.apply_chat_template).parameters
            if is_argument or name == "messages" or name in self.tokenizer.special_tokens_map:
                raise BadRequest(f"chat_template_kwargs cannot set {quoted(name)}.", "chat_template_kwargs")

    def _turn(self, message: Message, names: Mapping[str, str]) -> dict[str, Any]:
        more: dict[str, Any] = {}
        if message.name:
            more["name"] = message.name
        if message.reasoning:
            more["reasoning_content"] = message.reasoning
        if message.tool_calls:
            more["tool_calls"] = list(map(_written_call, message.tool_calls))
            if message.reasoning and not any(message.parts):
                more["thinking"] = message.reasoning  # gpt-oss's template refuses this key beside any words.
        if (answered := message.tool_call_id) is not None:
            more |= {"tool_call_id": _short_id(answered), "name": names.get(answered, message.name or "")}
        content = self._content(message)
        # The template puts its own space between words and calls.
        if message.tool_calls and isinstance(content, str):
            content = content.rstrip()
        return {"role": message.role, "content": content, **self._escaped(more)}

    def _check_length(self, texts: Sequence[str]) -> None:
        """Refuse texts that are far beyond the context, having read no more of them than it takes to know that."""
        text = "".join(texts)
        least = 0
        if len(text) <= max(self.context, _SLICE):
            return
        for start in range(0, len(text), _SLICE):
            (encoding,) = self._backend.encode_batch_fast([text[start : start + _SLICE]], add_special_tokens=False)
            least += len(encoding) - _TOKENS_PER_CUT
            self.check_tokens(least)

    def check_tokens(self, least: int) -> None:
        if least >= self.context:
            message = f"The prompt takes at least {least} tokens, and the model has room for {self.context}."
            raise ContextOverflow(message, "messages")

    def tokenize(self, text: str) -> list[int]:
        return self._encode(self._escape(text))

    def split(self, text: str) -> list[list[Any]]:
        """[token, its own text] for each token. The texts join into `text`, whatever the tokenizer normalises."""
        items = []
        for piece in filter(None, self._escape(text).split(self._mark)):
            encoding = self._backend.encode(piece, add_special_tokens=False)
            edges = pairwise([0, *(end for _, end in encoding.offsets[:-1]), len(piece)])
            items += [[token, piece[start:end]] for token, (start, end) in zip_longest(encoding.ids, edges)]
        return items

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode([token for token in tokens if token not in self._hidden], skip_special_tokens=False)

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        parts: list[dict[str, str]] = []
        # Neighbouring texts are joined first, or a control token could be typed in two halves.
        for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
            if is_text:
                parts.append({"type": "text", "text": self._escape("".join(map(str, run)))})
            else:
                parts += [{"type": part.kind} for part in run if not isinstance(part, str)]
        if self._typed_parts and any(part["type"] != "text" for part in parts):
            return parts
        return "".join(part["text"] for part in parts)

    def _escape(self, text: str) -> str:
        """Mark a cut inside each control token. Tokenized in two pieces, it is ordinary text."""
        while self._typed_control.search(text):
            text = self._typed_control.sub(lambda found: found[0][0] + self._mark + found[0][1:], text)
        return text

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._escaped, value))
        return self._escape(value) if isinstance(value, str) else value

    def _encode(self, text: str) -> list[int]:
        pieces = self._backend.encode_batch(text.split(self._mark), add_special_tokens=False)
        return [token for piece in pieces for token in piece.ids]


def _is_control(token: Any) -> bool:
    """Some checkpoints do not mark all their control tokens as special, but those are in brackets."""
    return len(token.content) > 1 and (token.special or token.content[0] in "<[")


def _texts_in(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        yield from (part for part in message.parts if isinstance(part, str))
        yield from (call.arguments for call in message.tool_calls)
        yield message.name or ""


def _described(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _written_call(call: ToolCall) -> dict[str, Any]:
    """Most templates take the arguments as an object."""
    function = {"name": call.name, "arguments": call.parsed_arguments()}
    return {"type": "function", "id": _short_id(call.id), "function": function}


def _short_id(call_id: str) -> str:
    """Some templates take only ids of nine letters and digits."""
    return hashlib.blake2b(call_id.encode()).hexdigest()[:9]
