"""Hums and short objections, said over an answer with `semantic_vad`: which of them interrupt it, and how soon."""

import asyncio
import statistics
import time
from contextlib import suppress
from typing import Any

from openai import AsyncOpenAI

from bench.agent.delay import synthesise, until
from bench.realtime import Microphone
from ray_omni import Audio
from tests.support import speech

_HUMS = ("Uh-huh.", "Mhm.", "Hmm.")
_OBJECTIONS = ("No.", "Wait.", "Stop!", "No, that's wrong.")
#: Single words in a human voice, from Asterisk's prompts.
_RECORDED = ("vm-no", "digits/2", "vm-and", "digits/8")
#: How long after a clip's end it is taken not to have interrupted.
_WATCH_S = 1.2


async def _interrupts_after(client: AsyncOpenAI, clip: Audio) -> float | None:
    """The seconds from the clip's first sound to `speech_started`. The stages are still at work on the answer."""
    session: Any = {
        "type": "realtime",
        "temperature": 0,
        "audio": {"input": {"turn_detection": {"type": "semantic_vad"}}},
    }
    question: Any = {
        "type": "message",
        "role": "user",
        "content": [{"type": "input_text", "text": "Tell me a long story."}],
    }
    async with asyncio.timeout(120), client.realtime.connect(model="gpt-realtime") as connection:
        await connection.session.update(session=session)
        await connection.conversation.item.create(item=question)
        microphone = Microphone(connection)
        sending = asyncio.create_task(microphone.run())
        await connection.response.create()
        await until(connection, "response.output_audio.delta")
        await asyncio.sleep(0.5)
        start, _ = microphone.say(clip)
        delay = None
        with suppress(TimeoutError):
            await asyncio.wait_for(until(connection, "input_audio_buffer.speech_started"), clip.seconds + _WATCH_S)
            delay = time.perf_counter() - start
        sending.cancel()
    return delay


async def _measure(url: str) -> None:
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        voices = (await client.get("/audio/voices", cast_to=object))["voices"]
        kinds = {
            "Hums": [
                (text, await synthesise(client, text, voice, seed))
                for text in _HUMS
                for voice in voices
                for seed in (0, 1)
            ],
            "Objections": [(text, await synthesise(client, text, voice)) for text in _OBJECTIONS for voice in voices],
        }
        kinds["Objections"] += [(clip.text, clip.audio) for clip in map(speech.prompt, _RECORDED)]
        for kind, clips in kinds.items():
            found = [(text, await _interrupts_after(client, clip)) for text, clip in clips]
            delays = [delay for _, delay in found if delay is not None]
            times = (
                f", after a median of {statistics.median(delays):.2f} s and at most {max(delays):.2f} s"
                if delays
                else ""
            )
            print(f"{kind}: {len(delays)} of {len(found)} interrupted{times}")
            print(
                "  " + ", ".join(f"{text} {'-' if delay is None else round(delay, 2)}" for text, delay in found),
                flush=True,
            )


def report(url: str) -> None:
    asyncio.run(_measure(url))
