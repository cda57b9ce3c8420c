"""Hums and short objections, said over an answer with `semantic_vad`: which of them interrupt it, and how soon."""

import asyncio
import statistics
import time
from contextlib import suppress
from itertools import product
from typing import Any

from openai import AsyncOpenAI

from bench.agent.delay import synthesise, until
from bench.realtime import Microphone
from ray_omni import Audio
from tests.support import speech

#: Piper cannot hum with closed lips, and spells "Mm-hm" out. So this is the one backchannel that it can say.
_HUM = "Uh-huh."
_OBJECTIONS = ("No.", "Wait.", "Stop!", "No, that's wrong.")
#: Single words in a human voice, from Asterisk's prompts.
_RECORDED = ("vm-no", "digits/2", "vm-and", "digits/8")
#: How long after a clip's end it is taken not to have interrupted.
_WATCH_S = 1.2


async def _interrupts_after(client: AsyncOpenAI, clip: Audio, is_busy: bool) -> float | None:
    """The seconds from the clip's first sound to `speech_started`. With `is_busy`, the answer is still being made."""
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
        await connection.response.create(response={} if is_busy else {"max_output_tokens": 30})
        await until(connection, "response.output_audio.delta" if is_busy else "response.done")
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
        hums = [(_HUM, await synthesise(client, _HUM, voice, seed)) for voice in voices for seed in range(5)]
        objections = [(text, await synthesise(client, text, voice)) for text in _OBJECTIONS for voice in voices]
        objections += [(clip.text, clip.audio) for clip in map(speech.prompt, _RECORDED)]
        for is_busy, (name, clips) in product((True, False), [("Hums", hums), ("Objections", objections)]):
            kind = f"{name}, while the answer is {'being made' if is_busy else 'only playing'}"
            found = [(text, await _interrupts_after(client, clip, is_busy)) for text, clip in clips]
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
