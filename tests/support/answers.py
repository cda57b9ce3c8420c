"""Chat formats from real models' templates, schemas, and a thinker that writes what it is told."""

from functools import cache
from importlib.metadata import distribution

import torch

from ray_omni import Tool
from ray_omni.text.chat.format import ChatFormat
from tests.support.checkpoints import MEDIA_TOKENS, build_tokenizer

#: One of each call format that is learned from its template, and of each that is known by its markers.
TEMPLATES = ["qwen3", "qwen3_5_think", "qwen3_coder", "glm4moe", "glm5", "llama3_1", "mistral_large_4"]
TEMPLATES += [
    "deepseekv4_1_flash",
    "gemma4_v10",
    "gptoss",
    "deepseekv3_v4",
    "deepseekv3_v6",
    "lfm2_v2",
    "olmo3_instruct",
]
#: These templates write no earlier call by themselves.
TEMPLATES += ["lfm2", "deepseekv3_v3"]
WITHOUT_TOOLS = ["smollm2", "gemma"]
#: As in their own tokenizers, where only some are special.
_MARKERS = {
    "qwen3": (["<tool_call>", "</tool_call>", "<think>", "</think>"], False),
    "lfm2": (["<|tool_call_start|>", "<|tool_call_end|>"], True),
    "gemma4_v10": (["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"], True),
    "gptoss": (["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"], True),
    "mistral_large_4": (["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], True),
}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(most):
    return {"type": "string", "maxLength": most}


def between(low, high, kind="integer"):
    return {"type": kind, "minimum": low, "maximum": high}


WEATHER = Tool(
    "weather",
    "The forecast for a city.",
    record(city=text(12), days=between(1, 9), unit={"type": "string", "enum": ["C", "F"]}),
)
CLOCK = Tool("weather_clock", "The time.")
#: Each has only short values, so that a model with random weights comes to an end.
SCHEMAS = [
    WEATHER.parameters,
    record(ok={"type": "boolean"}, why={"anyOf": [text(8), {"type": "null"}]}),
    {"type": "array", "items": between(-50, 50), "minItems": 2, "maxItems": 5},
    {"enum": ["red", "grün", "青", 7, None, {"a": [1]}, "<|im_end|>", '"</tool_call>']},
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, step=between(0, 100) | {"multipleOf": 5}),
    {"type": "array", "prefixItems": [text(3), {"const": 1.5}, {"type": "boolean"}], "items": False, "minItems": 3},
    {"oneOf": [record(kind={"const": "cat"}, lives=between(1, 9)), record(kind={"const": "dog"}, name=text(5))]},
    {"allOf": [between(0, 999), between(900, 2000)]},
    record(a=text(4), b=between(0, 9)) | {"required": ["b"]},
    {
        "$defs": {"node": record(n=between(0, 9), next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})},
        "$ref": "#/$defs/node",
    },
    record(rows={"type": "array", "maxItems": 2, "items": record(ip={"type": "string", "format": "ipv4"})}),
    record(**{'qu"ote\\': {"type": "string", "minLength": 2, "maxLength": 3}, "名": {"type": ["null", "boolean"]}}),
]


def template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@cache
def chat_format(name):
    """The model's own template, on a tokenizer with a token for each byte."""
    tokenizer, _ = build_tokenizer(MEDIA_TOKENS)
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.add_tokens(*_MARKERS.get(name, ([], False)))
    return ChatFormat(tokenizer, template(name), 100_000, typed_parts=False)


def script(pipeline, written):
    """Make the thinker draw these tokens, or this text's, and then stop."""
    stage = pipeline.workers["thinker"].stage
    tokens = pipeline.family.thinker.chat.tokenizer.encode(written) if isinstance(written, str) else written
    tokens = [*tokens, *[pipeline.family.thinker.chat.tokenizer.eos_token_id] * 2]
    stage.engine.sampler = lambda logits, samplings, histories, positions: torch.tensor([tokens[n] for n in positions])
