"""python -m bench.call_soak: many calls to the CPU default, through barge-ins, tools, dropped sockets and kills.

Each call follows one of a few scripts, and must end with the conversation that the script gives undisturbed. It exits
with 1 on any fault.
"""

import argparse
import asyncio
import itertools
import os
import random
import signal
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

import psutil
import websockets

from bench.servers import Server, cpu_default
from bench.soak import is_flat, memory_mb
from ray_omni.media.encode import encode
from tests.api.harness import b64
from tests.api.raw_call import RawCall, open_socket
from tests.support import speech

POOLS = ("ingress", "listener", "thinker", "talker", "vocoder")
CALLERS = 8
CALLS_PER_KILL = 50
PROMPTS = ("auth-thankyou", "vm-goodbye", "vm-nomore")
#: Each step is the number of a prompt to say, or "tool". A prompt in a tuple is interrupted by the step after it.
SCRIPTS: list[list[Any]] = [[0, 1], [(2,), 0], [1, "tool"], [(0,), 2]]
TOOL = {"type": "function", "name": "get_time", "parameters": {"type": "object", "properties": {}}}
#: The voice detector's frame. Each clip is a whole number of them, so it is cut at the same sample after any resume.
_FRAME_BYTES = 2 * 24 * 32
_SILENCE = b64(bytes(32 * _FRAME_BYTES))


class Caller:
    """Follows a script. After a lost connection it resumes, and does again the step that it was in."""

    def __init__(self, url: str, clips: list[str], counts: Counter[str], dice: random.Random | None) -> None:
        self._url = url
        self._clips = clips
        self._counts = counts
        self._dice = dice
        self._query = "resumable=true"
        #: The items of the steps that are done.
        self._settled: list[str] = []

    async def follow(self, script: list[Any]) -> list[Any]:
        """The conversation that the server has at the end."""
        steps = list(script)
        while True:
            with suppress(websockets.ConnectionClosedError, websockets.InvalidMessage, ConnectionError):
                async with open_socket(self._url, self._query) as socket:
                    call = await self._begin(RawCall(socket))
                    while steps:
                        count = 2 if isinstance(steps[0], tuple) else 1
                        self._settled += await self._take(call, steps[:count])
                        del steps[:count]
                        self._maybe_drop(call)
                    return [await self._retrieve(call, item_id) for item_id in self._settled]
            self._counts["resumes"] += 1

    async def _begin(self, call: RawCall) -> RawCall:
        resume = (await call.until("session.created"))["resume"]
        self._query = f"resume={resume['token']}"
        kept, extra = resume["item_ids"][: len(self._settled)], resume["item_ids"][len(self._settled) :]
        assert kept == self._settled, "an item that the caller was told of is lost"
        for item_id in extra:
            await call.send("conversation.item.delete", item_id=item_id)
        if not self._settled:  # Otherwise the settings must have been kept.
            audio = {"input": {"transcription": {"language": "en"}}}
            await call.update(instructions="Be brief.", temperature=0, max_output_tokens=6, audio=audio)
        return call

    async def _take(self, call: RawCall, steps: list[Any]) -> list[str]:
        """Returns the ids of the items that the steps have added."""
        call.events.clear()
        if steps == ["tool"]:
            asked = await call.answer(tools=[TOOL], tool_choice="required", max_output_tokens=40)
            assert asked["status"] == "completed", asked
            await call.add(type="function_call_output", call_id=asked["output"][0]["call_id"], output="Noon.")
            await call.send("response.create")
            self._counts["tool calls"] += 1
        elif len(steps) == 2:
            await self._say(call, steps[0][0], _SILENCE)
            item_id = (await call.until("response.output_audio_transcript.delta"))["item_id"]
            await self._say(call, steps[1])
            await call.until("input_audio_buffer.speech_started")
            await call.send("conversation.item.truncate", item_id=item_id, audio_end_ms=0)
            await call.until("conversation.item.truncated")
            await call.send("input_audio_buffer.append", audio=_SILENCE)
            self._counts["barge-ins"] += 1
        else:
            await self._say(call, steps[0], _SILENCE)
        await call.until("response.created")
        self._maybe_drop(call)
        response = (await call.until("response.done"))["response"]
        assert response["status"] in ("completed", "incomplete"), response
        sounded = {event["response_id"] for event in call.events if event["type"] == "response.output_audio.delta"}
        assert response["id"] in sounded, "an answer had no sound"
        return [event["item"]["id"] for event in call.events if event["type"] == "conversation.item.added"]

    async def _say(self, call: RawCall, prompt: int, *more: str) -> None:
        for audio in self._clips[prompt], *more:
            await call.send("input_audio_buffer.append", audio=audio)

    async def _retrieve(self, call: RawCall, item_id: str) -> Any:
        await call.send("conversation.item.retrieve", item_id=item_id)
        item = (await call.until("conversation.item.retrieved"))["item"]
        return {key: value for key, value in item.items() if key not in ("id", "call_id")}

    def _maybe_drop(self, call: RawCall) -> None:
        if self._dice and self._dice.random() < 0.05:
            self._counts["dropped sockets"] += 1
            call.drop()
            raise ConnectionError


def _clip(name: str) -> str:
    """A second of silence comes first, so that the voice detector is in the same state whatever came before."""
    audio = speech.prompt(name).audio
    pcm = bytes(32 * _FRAME_BYTES) + encode(audio.samples, audio.sample_rate, "pcm")
    return b64(pcm + bytes(-len(pcm) % _FRAME_BYTES))


def replica_pids(server: Server, pool: str) -> list[int]:
    if pool != "ingress":
        return [replica["pid"] for replica in server.replicas(pool)]
    pids = []
    for child in server.process.children(recursive=True):
        with suppress(psutil.Error):
            pids += [child.pid] if ":ingress" in "".join(child.cmdline()) else []
    return pids


async def kill_in_turn(server: Server, spared: set[int], counts: Counter[str]) -> None:
    """Kill one replica of each pool in turn, once it is serving again."""
    for number, pool in enumerate(itertools.cycle(POOLS), 1):
        while True:
            await asyncio.sleep(1)
            if counts["calls"] < (number - 0.5) * CALLS_PER_KILL:
                continue
            if victims := set(await asyncio.to_thread(replica_pids, server, pool)) - spared:
                os.kill(victims.pop(), signal.SIGKILL)
                counts[f"{pool} kills"] += 1
                break


async def soak(server: Server, count: int) -> bool:
    clips = list(map(_clip, PROMPTS))
    expected = [await Caller(server.url, clips, Counter(), None).follow(script) for script in SCRIPTS]
    counts = Counter[str]()

    async def run(numbers: Any) -> None:
        for number in numbers:
            script = number % len(SCRIPTS)
            try:
                async with asyncio.timeout(300):
                    found = await Caller(server.url, clips, counts, random.Random(number)).follow(SCRIPTS[script])
                assert found == expected[script], f"{found} is not {expected[script]}"
            except Exception as error:
                print(f"call {number}: {error!r}", file=sys.stderr, flush=True)
                counts["wrong or lost"] += 1
            counts["calls"] += 1

    # One replica of each pool lives through it all, so that a leak can show.
    spared = {replica_pids(server, pool)[0] for pool in POOLS}
    samples = [memory_mb()]
    killer = asyncio.create_task(kill_in_turn(server, spared, counts))
    for quarter in range(4):
        numbers = iter(range(quarter * count // 4, (quarter + 1) * count // 4))
        await asyncio.gather(*(run(numbers) for _ in range(CALLERS)))
        samples.append(memory_mb())
        print(dict(counts), flush=True)
    assert not killer.done(), killer.exception()
    killer.cancel()
    killed_each = all(counts[f"{pool} kills"] for pool in POOLS)
    return is_flat(samples) and killed_each and not counts["wrong or lost"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.call_soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    count = parser.parse_args().calls
    # With two replicas of each stage, more threads would only wait for each other.
    stages = [f"stages.{pool}.{key}" for pool in POOLS[1:] for key in ("replicas=2", "threads=1")]
    with cpu_default("ingress.replicas=2", "turn_model=null", *stages) as server:
        passed = asyncio.run(soak(server, count))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
