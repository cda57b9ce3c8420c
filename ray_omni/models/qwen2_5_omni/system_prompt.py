"""The talker was trained under one system prompt, and transformers warns that speech may suffer without it."""

from collections.abc import Sequence

from ray_omni.pipeline.protocol.request import Message

TRAINED_PROMPT = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory and "
    "visual inputs, as well as generating text and speech."
)


def with_trained_prompt(messages: Sequence[Message]) -> Sequence[Message]:
    """Unless the caller gave a system prompt."""
    is_given = any(message.role == "system" for message in messages)
    return messages if is_given else [Message("system", TRAINED_PROMPT), *messages]
