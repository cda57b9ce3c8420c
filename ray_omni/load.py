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
    """No two begin alike, so that a prefix cache cannot answer for the model."""
    return f"Question {number}: tell me about {_TOPICS[number % len(_TOPICS)]}."


def chat_body(text: str, tokens: int, speak: bool, frames: int | None = None, model: str | None = None) -> dict:
    """A greedy request whose answer has a fixed length."""
    fixed = {"temperature": 0, "ignore_eos": True}
    body: dict[str, Any] = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, **fixed}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "modalities": ["text"]}
    if speak:
        body |= {"modalities": ["text", "audio"], "audio": {"format": "wav"}}
    if frames:
        body["sampling_params_list"] = [fixed | {"max_tokens": tokens}, fixed | {"max_tokens": frames}]
    return body | ({"model": model} if model else {})


@dataclass
class Trace:
    """When each part of one reply arrived, in seconds since it was asked for."""

    text: list[float] = field(default_factory=list)
    #: (arrival, seconds of sound)
    audio: list[tuple[float, float]] = field(default_factory=list)
    end: float = 0
    tokens: int = 0

    def measures(self) -> dict[str, float]:
        found = {"completion_s": self.end}
        if self.text:
            found["first_text_s"] = self.text[0]
        if self.audio:
            played, start = 0.0, 0.0
            for arrival, seconds in self.audio:
                start = max(start, arrival - played)
                played += seconds
            found |= {"first_audio_s": self.audio[0][0], "gapless_s": start, "real_time_factor": self.end / played}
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
    async def send_all() -> Run:
        turns = asyncio.Semaphore(concurrency)

        async def send(body: dict) -> Trace:
            async with turns:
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
    trace, started, finished = trace or Trace(), time.perf_counter(), False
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
                delta, finished = choice["delta"], finished or bool(choice.get("finish_reason"))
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
