"""How quickly a running service answers a spoken turn, and how quickly it stops when interrupted.

    python bench/realtime.py --url http://127.0.0.1:8000

The questions are spoken by the service itself, so it needs a trained model. They are sent at the pace of a microphone.
"""

import argparse
import asyncio
import base64
import os
import statistics
import time
from collections import defaultdict
from random import randrange
from typing import Any

import numpy as np
from openai import AsyncOpenAI

RATE = 24_000
FRAME = RATE // 50
# Each run asks something new, so that no cache answers for a stage.
QUESTION = "Please tell me a very long story about {} brave dragons and a castle."
INTERRUPTION = "Wait, stop, I have a different question for you."


class Microphone:
    """Sends a frame every 20 ms, as soon as it would have been recorded: speech if any is queued, else silence."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._queued = np.zeros(0, "<i2")
        self._position = time.perf_counter()

    def say(self, speech: np.ndarray) -> tuple[float, float]:
        """The times at which the speech begins and ends."""
        self._queued = speech
        return self._position, self._position + len(speech) / RATE

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._position + FRAME / RATE - time.perf_counter())
            frame, self._queued = self._queued[:FRAME], self._queued[FRAME:]
            self._position += FRAME / RATE
            audio = base64.b64encode(frame.tobytes().ljust(2 * FRAME, b"\0")).decode()
            await self._connection.input_audio_buffer.append(audio=audio)


async def spoken(client: AsyncOpenAI, model: str, text: str) -> np.ndarray:
    """Without the silence at either end, so that times count from the speech itself."""
    reply = await client.audio.speech.create(
        model=model, input=text, voice="alloy", response_format="pcm", extra_body={"seed": 0}
    )
    samples = np.frombuffer(reply.content, "<i2")
    loud = np.flatnonzero(np.abs(samples / 32768) > 0.02)
    return samples[loud[0] : loud[-1]]


async def is_busy(client: AsyncOpenAI) -> bool:
    status: Any = await client.get("/status", cast_to=object)
    return any(replica["in_flight"] for stage in status["stages"].values() for replica in stage["replicas"])


async def trial(client: AsyncOpenAI, model: str, clips: list[np.ndarray], session: Any) -> dict[str, float]:
    async def until(*kinds: str) -> Any:
        while (event := await connection.recv()).type not in kinds:
            if event.type == "error":
                raise SystemExit(event.error.message)
        return event

    seconds = {}
    async with asyncio.timeout(300), client.realtime.connect(model=model) as connection:
        await connection.session.update(session=session)
        await until("session.updated")
        microphone = Microphone(connection)
        sending = asyncio.create_task(microphone.run())
        try:
            _, end = microphone.say(clips[0])
            await until("input_audio_buffer.speech_stopped")
            seconds["end of speech to turn detected"] = time.perf_counter() - end
            if (await until("response.output_audio.delta", "response.done")).type == "response.done":
                return seconds
            seconds["end of speech to first audio"] = time.perf_counter() - end
            start, _ = microphone.say(clips[1])
            # A client stops its loudspeaker at this event.
            if (await until("input_audio_buffer.speech_started", "response.done")).type == "response.done":
                return seconds  # The answer was over too soon to be interrupted.
            seconds["barge-in to silence"] = time.perf_counter() - start
            await until("response.done")
            seconds["barge-in to response.done"] = time.perf_counter() - start
        finally:
            sending.cancel()
        while await is_busy(client):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        seconds["barge-in to every stage idle"] = time.perf_counter() - start
    return seconds


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--runs", type=int, default=7, help="counted, after one to warm up")
    parser.add_argument("--silence-ms", type=int, default=500, help="the pause that ends a turn")
    args = parser.parse_args()
    base_url = args.url.rstrip("/").removesuffix("/v1") + "/v1"
    async with AsyncOpenAI(base_url=base_url, api_key=os.environ.get("RAY_OMNI_API_KEY") or "unused") as client:
        model = (await client.models.list()).data[0].id
        detection = {"type": "server_vad", "silence_duration_ms": args.silence_ms}
        results: dict[str, list[float]] = defaultdict(list)
        for run in range(args.runs + 1):
            clips = [await spoken(client, model, text) for text in (QUESTION.format(randrange(2, 999)), INTERRUPTION)]
            session = {"type": "realtime", "seed": run, "audio": {"input": {"turn_detection": detection}}}
            for name, value in (await trial(client, model, clips, session)).items():
                results[name] += [1000 * value] if run else []
    print(f"{model}; a turn ends after {args.silence_ms} ms of silence, which the first two rows include")
    print(f"{'ms':32}{'median':>8}{'min':>8}{'max':>8}{'runs':>6}")
    for name, values in results.items():
        if values:
            print(f"{name:32}{statistics.median(values):8.0f}{min(values):8.0f}{max(values):8.0f}{len(values):6}")


if __name__ == "__main__":
    asyncio.run(main())
