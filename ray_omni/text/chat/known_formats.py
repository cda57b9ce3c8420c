"""The formats that models were trained on, where their chat templates do not give them away to `learn_call_format`."""

from ray_omni.text.chat.answer_format import CallFormat, Literals

_PYTHON = Literals("(", "=", ", ", ")")
_GEMMA = Literals("{", ":", ",", "}", quote='<|"|>')
#: gpt-oss puts each thing that it writes on a channel.
_TO_FUNCTION = "<|channel|>commentary to=functions."
TEXT_CHANNEL = "<|channel|>final<|message|>"
REASONING_CHANNEL = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")

_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"
_DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"
_DEEPSEEK_END = "<｜tool▁call▁end｜>"
_DEEPSEEK_LAST = "<｜tool▁calls▁end｜>"

#: Each format comes after the texts that show it, in a template or among the tokenizer's control tokens.
_FORMATS: list[tuple[list[str], CallFormat]] = [
    # Gemma 4
    (
        ["<|tool_call>call:"],
        CallFormat("<|tool_call>call:", "", "<tool_call|><|tool_call>call:", "<tool_call|>", _GEMMA),
    ),
    # gpt-oss
    ([TEXT_CHANNEL], CallFormat(_TO_FUNCTION, " <|constrain|>json<|message|>", None, "", long_opener=_TO_FUNCTION)),
    # DeepSeek V3 and R1
    (
        [_DEEPSEEK_CALLS, "```json"],
        CallFormat(
            start=f"{_DEEPSEEK_CALLS}{_DEEPSEEK_CALL}function{_DEEPSEEK_SEPARATOR}",
            after_name="\n```json\n",
            between=f"\n```{_DEEPSEEK_END}\n{_DEEPSEEK_CALL}function{_DEEPSEEK_SEPARATOR}",
            end=f"\n```{_DEEPSEEK_END}{_DEEPSEEK_LAST}",
        ),
    ),
    # DeepSeek V3.1
    (
        [_DEEPSEEK_CALLS, "tool_calls"],
        CallFormat(
            start=_DEEPSEEK_CALLS + _DEEPSEEK_CALL,
            after_name=_DEEPSEEK_SEPARATOR,
            between=_DEEPSEEK_END + _DEEPSEEK_CALL,
            end=_DEEPSEEK_END + _DEEPSEEK_LAST,
        ),
    ),
    # LFM2
    (
        ["<|tool_call_start|>", "List of tools"],
        CallFormat("<|tool_call_start|>[", "", ", ", "]<|tool_call_end|>", _PYTHON),
    ),
    # Olmo 3
    (["<function_calls>", "tool_calls"], CallFormat("<function_calls>", "", "\n", "</function_calls>", _PYTHON)),
]

#: SmolLM2's template knows no tools, but its makers trained it on a list of calls.
_SMOLLM2 = CallFormat('<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>")
#: The format that the most models have seen in training.
_COMMONEST = CallFormat(
    start='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    end="}\n</tool_call>",
)


def known_format(template_and_tokens: str) -> CallFormat | None:
    for signs, calls in _FORMATS:
        if all(sign in template_and_tokens for sign in signs):
            return calls
    return None


def format_without_template(template: str) -> CallFormat:
    """The format of a forced call, for a model whose template knows no tools."""
    return _SMOLLM2 if "named SmolLM" in template else _COMMONEST
