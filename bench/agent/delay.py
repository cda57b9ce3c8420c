"""What the choice step adds to a turn's delay: the same spoken turns, in realtime calls with tools and without."""

import asyncio
import os
import statistics
import time
from typing import Any

import numpy as np
from openai import AsyncOpenAI

from bench.agent.business import Business
from bench.realtime import RATE, Microphone
from ray_omni import Audio

#: None of these needs a call, so the choice is all that the two kinds of call differ in.
_TURNS = (
    "Hello, good morning.",
    "I'm a bit nervous about dentists, to be honest.",
    "Okay, that's good to know.",
    "Sorry, could you say that again?",
    "Great, thank you so much.",
)
#: How long the caller waits before the first turn. The instructions and the tools are read meanwhile.
_RINGING_S = 12


async def synthesise(client: AsyncOpenAI, text: str, voice: str = "alloy", seed: int = 0) -> Audio:
    speech = await client.audio.speech.create(
        model="tts-1", input=text, voice=voice, response_format="pcm", extra_body={"seed": seed}
    )
    return Audio(np.frombuffer(speech.content, "<i2") / 32768, RATE)


async def until(connection: Any, *kinds: str) -> Any:
    while (event := await connection.recv()).type not in kinds:
        if event.type == "error":
            raise RuntimeError(event.error.message)
    return event


async def _hold_call(client: AsyncOpenAI, business: Business, clips: list[Audio], has_tools: bool) -> list[float]:
    """The seconds from the end of each turn to its first audio. The caller hears each answer to its end."""
    # Each call has its own name, so that the prefix cache knows only what it would in use.
    instructions = f"{business.instructions} This is call {os.urandom(3).hex()}."
    tools = [{"type": "function", **tool} for tool in business.tools] if has_tools else []
    session: Any = {
        "type": "realtime",
        "instructions": instructions,
        "tools": tools,
        "temperature": 0,
        "max_output_tokens": 24,
    }
    delays = []
    async with asyncio.timeout(600), client.realtime.connect(model="gpt-realtime") as connection:
        await connection.session.update(session=session)
        microphone = Microphone(connection)
        sending = asyncio.create_task(microphone.run())
        await asyncio.sleep(_RINGING_S if has_tools else 2)
        for clip in clips:
            _, end = microphone.say(clip)
            if (await until(connection, "response.output_audio.delta", "response.done")).type != "response.done":
                delays.append(time.perf_counter() - end)
                await until(connection, "response.done")
            await asyncio.sleep(1)
        sending.cancel()
    return delays


async def _measure(url: str, business: Business, rounds: int) -> dict[bool, list[float]]:
    delays: dict[bool, list[float]] = {False: [], True: []}
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        clips = [await synthesise(client, text) for text in _TURNS]
        for _ in range(rounds):
            for has_tools in delays:
                delays[has_tools] += await _hold_call(client, business, clips, has_tools)
    return delays


def report(url: str, business: Business, rounds: int = 2) -> None:
    delays = asyncio.run(_measure(url, business, rounds))
    for has_tools, own in delays.items():
        listed = " ".join(f"{seconds:.2f}" for seconds in own)
        kind = "With" if has_tools else "Without"
        print(f"{kind} tools: median {statistics.median(own):.2f} s to first audio ({listed})")
    plain, chosen = map(statistics.median, delays.values())
    print(
        f"The choice adds {chosen - plain:.2f} s, which is {chosen / plain - 1:.2f} of the delay without it.",
        flush=True,
    )
