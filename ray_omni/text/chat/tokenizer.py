"""Loads a chat model's tokenizer, with its chat template from whichever file the checkpoint keeps it in."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from ray_omni.common.errors import ConfigError
from ray_omni.loading.checkpoint import Checkpoint

#: How the model types begin whose vocabulary may be in Mistral's own format.
_MISTRAL_TYPES = ("mistral", "ministral", "mixtral")
#: Put before a template that reads only typed parts, this gives it each message's text as one such part.
_TEXT_AS_PARTS = (
    "{%- set typed = namespace(messages=[]) -%}"
    "{%- for message in messages -%}"
    "{%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content -%}"
    "{%- set typed.messages = typed.messages + [dict(message, content=parts)] -%}"
    "{%- endfor -%}"
    "{%- set messages = typed.messages -%}"
)


def load_chat_tokenizer(checkpoint: Checkpoint) -> Any:
    """A tokenizer of the `tokenizers` library, whose chat template takes each message's content as a string."""
    is_mistral = checkpoint.json("config.json").get("model_type", "").startswith(_MISTRAL_TYPES)
    tekken = checkpoint.find("tekken.json") if is_mistral else None
    tokenizer = _load_tekken(checkpoint, tekken) if tekken else checkpoint.pretrained(AutoTokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(f"model: the tokenizer of {checkpoint.name} is not supported, as it has no tokenizer.json")

    tokenizer.chat_template = tokenizer.chat_template or _processor_template(checkpoint)
    if not tokenizer.chat_template and tekken:
        cure = "Run `pip install mistral-common`, which writes one from its tekken.json."
        raise ConfigError(f"model: {checkpoint.name} has no chat template. {cure}")
    if not tokenizer.chat_template:
        raise ConfigError(f"model: {checkpoint.name} has no chat template, so it is not a chat model")

    template = tokenizer.get_chat_template()
    if not _shows_text(tokenizer, template) and _shows_text(tokenizer, _TEXT_AS_PARTS + template):
        tokenizer.chat_template = _TEXT_AS_PARTS + template
    return tokenizer


def _load_tekken(checkpoint: Checkpoint, tekken: Path) -> Any:
    """Left to itself, transformers would give a mistral-common tokenizer, which has no Jinja template."""
    if checkpoint.find("tokenizer.json"):
        # This file has any tokens that a fine-tune added. Older ones split words by another rule than tekken.json's.
        tokenizer = checkpoint.pretrained(AutoTokenizer, mistral_format=False, fix_mistral_regex=True)
        if not (tokenizer.chat_template or _processor_template(checkpoint)):
            tokenizer.chat_template = convert_tekken_tokenizer(str(tekken)).chat_template
        return tokenizer
    jinja = checkpoint.find("chat_template.jinja")
    stored = checkpoint.json("tokenizer_config.json", optional=True).get("chat_template")
    template = jinja.read_text(encoding="utf-8") if jinja else stored or _processor_template(checkpoint)
    return convert_tekken_tokenizer(str(tekken), template)


def _processor_template(checkpoint: Checkpoint) -> str | None:
    """transformers reads this file for a processor, but not for a tokenizer."""
    return checkpoint.json("chat_template.json", optional=True).get("chat_template")


def _shows_text(tokenizer: Any, template: str) -> bool:
    """A processor's template may loop over a string as if it were a list of parts, and so write none of it."""
    text = "Is this written?"
    with suppress(Exception):  # A template is a program, and may fail in any way.
        turns = [{"role": "user", "content": text}]
        return text in tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False)
    return False
