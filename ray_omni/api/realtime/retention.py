"""Truncation by `retention_ratio`: once a conversation is over its limit, only that share of the limit is kept."""

import math
from collections.abc import Awaitable, Callable

from ray_omni.api.realtime.conversation import count_turns, without_oldest
from ray_omni.api.realtime.items import Item
from ray_omni.api.realtime.schema import RetentionRatio
from ray_omni.pipeline.protocol.events import Started

#: Counts the prompt that some items make. It gives None if they overflow the context.
Measure = Callable[[list[Item]], Awaitable[Started | None]]
#: Gives how many more tokens a prompt could have, and still leave room for its answer.
SpareTokens = Callable[[Started], float]


async def retained(items: list[Item], strategy: RetentionRatio, measure: Measure, spare: SpareTokens) -> list[Item]:
    """The items that stay. The last turn is always among them."""
    most = strategy.token_limits.post_instructions if strategy.token_limits else None
    limit = math.inf if most is None else most
    whole = await measure(items)
    if whole and spare(whole) >= 0 and whole.prompt_tokens <= limit:
        return items

    # The limit leaves out the instructions and the tools, which are nearly all of a prompt with one tiny turn.
    bare = await measure([Item("user", ["."], ["input_text"])])
    if bare is None:
        return items
    limit = min(limit, spare(bare))
    if whole and whole.prompt_tokens - bare.prompt_tokens <= limit:
        return items

    # Each count is a request to the service, so the fewest turns to drop are found by bisection.
    low = 1
    high = count_turns(items) - 1
    while low < high:
        middle = (low + high) // 2
        rest = await measure(without_oldest(items, middle))
        if rest and rest.prompt_tokens - bare.prompt_tokens <= strategy.retention_ratio * limit:
            high = middle
        else:
            low = middle + 1
    return without_oldest(items, low)
