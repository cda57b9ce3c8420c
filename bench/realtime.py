"""How quickly a service answers a spoken turn, and how quickly it stops when interrupted.

    python -m bench conversation             # the CPU default, beside one plain Whisper pass
    python -m bench.realtime --url URL       # any running service

Recorded human speech is sent at the pace of a microphone.
"""

import argparse
import asyncio
import base64
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from openai import AsyncOpenAI

from bench.comparison import Comparison, Setup, Side
from bench.hearing import plain_whisper
from bench.servers import ray_omni
from ray_omni import Audio
from ray_omni.media.resample import at_rate
from tests.support import speech
from tests.support.kokoro import published_voices

RATE = 24_000
FRAME = RATE // 50
SILENCE_S = 0.5
TURNS_A_SESSION = 3
#: Single sentences of 1 to 4 s, and then the LibriVox ones of 3 to 7 s, none with a pause that would end the turn.
_PROMPTS = "conf-onlyperson all-circuits-busy-now check-number-dial-again auth-thankyou vm-nomore conf-getpin vm-sorry"


class Microphone:
    """Sends a frame every 20 ms, as soon as it would have been recorded: speech if any is queued, over a faint hiss."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._noise = np.random.default_rng()
        self._queued = np.zeros(0)
        self._position = time.perf_counter()

    def say(self, audio: Audio) -> tuple[float, float]:
        """The times at which the speech itself begins and ends."""
        self._queued = at_rate(audio, RATE).numpy()
        loud = np.flatnonzero(np.abs(self._queued) > 0.05 * np.abs(self._queued).max())
        return self._position + loud[0] / RATE, self._position + loud[-1] / RATE

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._position + FRAME / RATE - time.perf_counter())
            frame = self._queued[:FRAME]
            self._queued = self._queued[FRAME:]
            self._position += FRAME / RATE
            # With the hiss, no two turns are the same to a cache.
            frame = np.pad(frame, (0, FRAME - len(frame))) + self._noise.normal(0, 2e-4, FRAME)
            audio = base64.b64encode((frame.clip(-1, 1) * 32767).astype("<i2").tobytes()).decode()
            await self._connection.input_audio_buffer.append(audio=audio)


def turns() -> list[Audio]:
    return [clip.audio for clip in (*map(speech.prompt, _PROMPTS.split()), *speech.read_aloud())]


async def hold_call(client: AsyncOpenAI, clips: Sequence[Audio], name: str, found: dict[str, list[float]]) -> None:
    """The caller hears the first second of each answer, and then interrupts it with the next turn."""

    async def until(*kinds: str) -> Any:
        while (event := await connection.recv()).type not in kinds:
            if event.type == "error":
                raise RuntimeError(event.error.message)
        return event

    model = (await client.models.list()).data[0].id
    async with asyncio.timeout(300), client.realtime.connect(model=model) as connection:
        detection = {"type": "server_vad", "silence_duration_ms": round(1000 * SILENCE_S)}
        # Each call has its own name, so that the prefix cache knows only what it would in use.
        session = {"instructions": f"You answer call {name}.", "audio": {"input": {"turn_detection": detection}}}
        await connection.session.update(session={"type": "realtime", "seed": 0, **session})
        await until("session.updated")
        microphone = Microphone(connection)
        sending = asyncio.create_task(microphone.run())
        try:
            for number, clip in enumerate(clips):
                start, end = microphone.say(clip)
                await until("input_audio_buffer.speech_started")  # A client stops its loudspeaker at this event.
                found["barge-in"] += [time.perf_counter() - start] if number else []
                await until("input_audio_buffer.speech_stopped")
                assert time.perf_counter() > end, "the turn was ended at a pause within it"
                found["turn detected"].append(time.perf_counter() - end)
                if (await until("response.output_audio.delta", "response.done")).type != "response.done":
                    found["first audio"].append(time.perf_counter() - end)
                await asyncio.sleep(1)
        finally:
            sending.cancel()


async def measure(url: str, sessions: int, rounds: int) -> dict[str, list[float]]:
    """In a round, each session says every turn once. Each begins with another."""
    clips = turns()
    found = defaultdict[str, list[float]](list)

    async def calls(first: int) -> None:
        order = (clips[first:] + clips[:first]) * rounds
        for at in range(0, len(order), TURNS_A_SESSION):
            await hold_call(client, order[at : at + TURNS_A_SESSION], os.urandom(3).hex(), found)

    base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
    async with AsyncOpenAI(base_url=base_url, api_key=os.environ.get("RAY_OMNI_API_KEY") or "unused") as client:
        await hold_call(client, clips[:1], "zero", defaultdict(list))
        await asyncio.gather(*(calls(n * len(clips) // sessions) for n in range(sessions)))
    return found


def summary(found: dict[str, list[float]]) -> dict[str, float]:
    medians = {name: statistics.median(values) for name, values in found.items()}
    return medians | {"first audio, 95th": float(np.percentile(found["first audio"], 95))}


def conversation(setup: Setup) -> Iterator[Comparison]:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(os.cpu_count() or 1)
    recognise = plain_whisper()
    passes = []
    with ray_omni(Path(__file__).parents[1] / "deployments/cpu.yaml") as server:
        for sessions in 1, 2:
            found = asyncio.run(measure(server.url, sessions, setup.rounds))
            time.sleep(2)  # Until the stages are idle.
            for clip in turns():
                began = time.perf_counter()
                recognise(at_rate(clip, 16_000).numpy())
                passes.append(time.perf_counter() - began)
            measures = summary(found) | {"a Whisper pass": statistics.median(passes)}
            measures["beyond / pass"] = (measures["first audio"] - SILENCE_S) / measures["a Whisper pass"]
            title = f"Seconds from the end of speech, in {len(found['first audio'])} turns, {sessions} at once"
            yield Comparison(title, Side("ray_omni", [measures], dict(found)), None)


def conversation_large(setup: Setup) -> Iterator[Comparison]:
    """Each turn is said once, since the answers are slow."""
    config = Path(__file__).parents[1] / "deployments/cpu_large.yaml"
    with ray_omni(config, f"stages.talker.voice_dir={published_voices()}") as server:
        found = asyncio.run(measure(server.url, sessions=1, rounds=1))
        print("\n".join(line for line in server.log.read_text().splitlines() if "first_audio_s" in line))
    title = f"cpu_large.yaml: seconds from the end of speech, in {len(found['first audio'])} turns"
    yield Comparison(title, Side("ray_omni", [summary(found)], dict(found)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--sessions", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1, help=f"of {len(turns())} turns")
    args = parser.parse_args()
    for name, seconds in summary(asyncio.run(measure(args.url, args.sessions, args.rounds))).items():
        print(f"{name:20}{seconds:.2f} s")


if __name__ == "__main__":
    main()
