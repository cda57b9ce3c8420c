"""A load generator for any server with a streaming chat route, and how its replies would play."""

import asyncio
import base64
import io
import json
import statistics
import time
import wave
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

_PCM_BYTES_PER_SECOND = 48_000
_TOPICS = ("the sea", "volcanoes", "bees", "the moon", "bread", "rivers", "chess", "rain", "trains", "owls", "glass")


class LoadError(Exception):
    pass


def question(number: int) -> str:
    """A question for each number. No two begin alike, so that a prefix cache cannot answer for the model."""
    return f"Question {number}: tell me about {_TOPICS[number % len(_TOPICS)]}."


def chat_body(text: str, tokens: int, speak: bool, frames: int | None = None, model: str | None = None) -> dict:
    """A greedy request whose answer has a fixed length."""
    greedy = {"temperature": 0, "ignore_eos": True}
    body: dict[str, Any] = {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        "modalities": ["text"],
        **greedy,
    }
    if speak:
        body["modalities"] = ["text", "audio"]
        body["audio"] = {"format": "wav"}
    if frames:
        body["sampling_params_list"] = [greedy | {"max_tokens": tokens}, greedy | {"max_tokens": frames}]
    if model:
        body["model"] = model
    return body


@dataclass
class Trace:
    """When each part of one reply arrived, in seconds since it was asked for."""

    text: list[float] = field(default_factory=list)
    #: For each chunk of sound, when it arrived and how many seconds it holds.
    audio: list[tuple[float, float]] = field(default_factory=list)
    end: float = 0
    tokens: int = 0

    def measures(self) -> dict[str, float]:
        found = {"completion_s": self.end}
        if self.text:
            found["first_text_s"] = self.text[0]
        if self.audio:
            # Playback has no gaps if it starts so late that every chunk arrives before it is due.
            played = 0.0
            gapless_start = 0.0
            for arrival, seconds in self.audio:
                gapless_start = max(gapless_start, arrival - played)
                played += seconds
            found["first_audio_s"] = self.audio[0][0]
            found["gapless_s"] = gapless_start
            found["real_time_factor"] = self.end / played
        return found


@dataclass
class Run:
    traces: list[Trace]
    seconds: float

    def summary(self) -> dict[str, Any]:
        measures = [trace.measures() for trace in self.traces]
        names = dict.fromkeys(name for some in measures for name in some)
        return {
            "job_s": self.seconds,
            "tokens_per_s": sum(trace.tokens for trace in self.traces) / self.seconds,
            **{name: spread([some[name] for some in measures if name in some]) for name in names},
        }


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def run(url: str, bodies: Sequence[dict], concurrency: int, headers: Mapping[str, str] | None = None) -> Run:
    """Send every body, with at most `concurrency` in flight."""

    async def send_all() -> Run:
        slots = asyncio.Semaphore(concurrency)

        async def send(body: dict) -> Trace:
            async with slots:
                return await trace_reply(session, url, body)

        async with open_session(headers) as session:
            started = time.perf_counter()
            return Run(await asyncio.gather(*map(send, bodies)), time.perf_counter() - started)

    try:
        return asyncio.run(send_all())
    except aiohttp.ClientError as error:
        raise LoadError(f"no answer from {url}: {error}") from None


def open_session(headers: Mapping[str, str] | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=600),
        read_bufsize=1 << 24,  # A chunk of sound is one line.
    )


async def trace_reply(session: aiohttp.ClientSession, url: str, body: dict, trace: Trace | None = None) -> Trace:
    """Send one request. A caller that gives its own `trace` can watch it fill."""
    trace = trace or Trace()
    started = time.perf_counter()
    finished = False
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise LoadError(f"{response.status}: {await response.text()}")
        async for line in response.content:
            now = time.perf_counter() - started
            event = json.loads(line[5:]) if line.startswith(b"data: {") else {}
            if "error" in event:
                raise LoadError(str(event["error"]))
            trace.tokens = (event.get("usage") or {}).get("completion_tokens", trace.tokens)
            for choice in event.get("choices") or ():
                delta = choice["delta"]
                finished = finished or bool(choice.get("finish_reason"))
                # vLLM-Omni puts sound in `content`.
                in_content = delta.get("content") if event.get("modality") == "audio" else None
                if sound := (delta.get("audio") or {}).get("data") or in_content:
                    trace.audio.append((now, _seconds(base64.b64decode(sound))))
                elif delta.get("content") or choice.get("token_ids"):
                    trace.text.append(now)
    if not finished:
        raise LoadError("a stream ended without a finish reason")
    trace.end = time.perf_counter() - started
    return trace


def _seconds(sound: bytes) -> float:
    if not sound.startswith(b"RIFF"):
        return len(sound) / _PCM_BYTES_PER_SECOND
    with wave.open(io.BytesIO(sound)) as file:
        return file.getnframes() / file.getframerate()
