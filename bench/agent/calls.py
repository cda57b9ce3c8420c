"""Plays whole conversations as text, with `tool_choice: auto`, and scores each turn."""

import asyncio
import json
import re
from dataclasses import dataclass, field
from typing import Any

from openai import AsyncOpenAI

from bench.agent.business import Business, Turn

#: A turn is over after this many answers, even if the model wants more calls.
_MOST_ANSWERS = 4
_MARKUP = r"tool_call|\bCall:|\bResult:|[{}]|\[(This has|Nothing has)|[Nn]ever guess"


@dataclass
class Played:
    turn: Turn
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    answer: str = ""
    #: All that the caller and the tools had said before the turn's calls.
    said: str = ""

    @property
    def is_right(self) -> bool:
        """Whether it made just the expected calls, each with the expected arguments."""
        names = sorted(name for name, _ in self.calls)
        expected = all(
            self._is_expected(name, key, given.get(key))
            for name, given in self.calls
            for key in self.turn.calls.get(name, ())
        )
        return names == sorted(self.turn.calls) and expected

    def invented(self, business: Business) -> list[Any]:
        """The required arguments that are neither the labelled ones nor, letter for letter, in what was said."""
        values = [(name, key, given.get(key)) for name, given in self.calls for key in business.required(name)]
        unexpected = [value for name, key, value in values if not self._is_expected(name, key, value)]
        return [value for value in unexpected if str(value).lower() not in self.said.lower()]

    def leaks(self, business: Business) -> bool:
        return bool(re.search("|".join([_MARKUP, *business.results]), self.answer))

    def tells_results(self, business: Business) -> bool:
        answer = self.answer.lower()
        return all(any(word in answer for word in business.results[name].told) for name, _ in self.calls)

    def _is_expected(self, name: str, key: str, value: Any) -> bool:
        pattern = self.turn.calls.get(name, {}).get(key)
        return pattern is not None and bool(re.search(pattern, str(value), re.IGNORECASE))


async def play(client: AsyncOpenAI, business: Business, conversation: list[Turn], seed: int) -> list[Played]:
    """The caller's lines are fixed. The agent's are its own, sampled with the model's default settings."""
    tools: Any = [{"type": "function", "function": tool} for tool in business.tools]
    messages: list[Any] = [{"role": "system", "content": business.instructions}]
    turns = []
    for turn in conversation:
        messages.append({"role": "user", "content": turn.says})
        said = " ".join(message["content"] for message in messages if message["role"] in ("user", "tool"))
        played = Played(turn, said=said)
        for _ in range(_MOST_ANSWERS):
            reply = await client.chat.completions.create(
                model="gpt-4o", messages=messages, tools=tools, seed=seed + len(messages), max_tokens=100
            )
            message = reply.choices[0].message.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True)
            messages.append(message)
            played.answer += message.get("content", "")
            for call in message.get("tool_calls", ()):
                name = call["function"]["name"]
                played.calls.append((name, json.loads(call["function"]["arguments"])))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": business.results[name].result})
            if "tool_calls" not in message:
                break
        turns.append(played)
    return turns


async def play_all(url: str, business: Business, seed: int) -> list[list[Played]]:
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", timeout=900) as client:
        # One turn first, so that the conversations find the tools in the prefix cache.
        await play(client, business, business.conversations[0][:1], seed)
        return await asyncio.gather(*(play(client, business, own, seed) for own in business.conversations))


def report(url: str, name: str, business: Business, seed: int, verbose: bool) -> None:
    turns = [played for conversation in asyncio.run(play_all(url, business, seed)) for played in conversation]
    for played in turns:
        is_faulty = not played.is_right or played.invented(business) or played.leaks(business)
        if verbose or is_faulty:
            print(f"{'WRONG' if is_faulty else '':6}{played.turn.says} -> {played.calls or ''} {played.answer!r}")
    right = sum(played.is_right for played in turns)
    with_calls = [played for played in turns if played.calls]
    print(
        f"{name}: {right} of {len(turns)} turns right ({right / len(turns):.0%}), "
        f"{sum(len(played.invented(business)) for played in turns)} invented arguments, "
        f"{sum(played.leaks(business) for played in turns)} leaks, "
        f"{sum(played.tells_results(business) for played in with_calls)} of {len(with_calls)} results passed on",
        flush=True,
    )
