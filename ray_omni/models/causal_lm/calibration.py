"""Finds out which of each layer's inputs are large, by running the model on a short conversation.

A few inputs are many times larger than the rest, and the same ones for any text. An error in their weights counts for
as much more, so int4 chooses its scales with them in mind.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.text.chat.tokenizer import load_chat_tokenizer

#: The user and the assistant take turns. They use prose, numbers, code, JSON and several languages.
_TURNS = (
    "Hi! My train to Lyon left at 7:45 and I missed it. What should I do now?",
    "I'm sorry to hear that. Go to the ticket desk first, since many fares can be changed for a fee of about €15. "
    "If the next train is full, a coach takes roughly five and a half hours.",
    "Why do leaves turn red in autumn?",
    "As the days shorten, a tree stops making chlorophyll and takes its nitrogen back. Yellow pigments that were there "
    "all summer then show, while some species, such as maples, make red ones from the sugar left in the leaf.",
    "Write a function that counts the words in a file, and show its result as JSON.",
    "```python\ndef count_words(path):\n    with open(path) as file:\n        return len(file.read().split())\n```\n\n"
    'For a short letter it might give {"file": "letter.txt", "words": 212, "empty": false}.',
    "What is 17 × 24, and how much is 15% of that?",
    "1. 17 × 24 = 408.\n2. 15% of 408 is **61.2**.",
    "¿Dónde está la estación? Wo ist der Bahnhof? Où est la gare ? 车站在哪里？",
    "Each of those asks where the station is. Walk past the bakery, turn left at the bridge, and you will see it.",
    "Tell me the start of a story.",
    'Nobody had lit the harbour lamp since 1962. "Somebody is up there," whispered Amara, and her brother, who had '
    "never believed a word she said, quietly put down his oar.",
)
_MOST_TOKENS = 512


class _Watching(TorchFunctionMode):
    """Records what each linear layer is given. It also multiplies in float32, since most CPUs are slow in bfloat16."""

    def __init__(self) -> None:
        super().__init__()
        #: The mean square of each input, by the `id` of the layer's weight.
        self.mean_squares: dict[int, torch.Tensor] = {}

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is not F.linear or kwargs:
            return function(*args, **kwargs or {})
        x, weight, *_ = args
        # The first token is the attention's sink. Its inputs are enormous, and unlike those of any other.
        self.mean_squares[id(weight)] = x.flatten(0, -2)[1:].float().square().mean(0)
        return function(*(None if tensor is None else tensor.float() for tensor in args)).to(x.dtype)


def measure_importance(model: Any, checkpoint: Checkpoint) -> dict[nn.Module, torch.Tensor]:
    """The mean square of each input of each `nn.Linear` in the model's layers."""
    roles = ("user", "assistant")
    messages = [{"role": roles[number % 2], "content": text} for number, text in enumerate(_TURNS)]
    tokens = load_chat_tokenizer(checkpoint).apply_chat_template(messages, return_dict=False)
    length = min(_MOST_TOKENS, model.config.max_position_embeddings)
    with _Watching() as watching:
        model.base_model(torch.tensor([tokens[:length]]), use_cache=False)
    linears = (module for module in model.base_model.modules() if isinstance(module, nn.Linear))
    return {linear: watching.mean_squares[id(linear.weight)] for linear in linears}
