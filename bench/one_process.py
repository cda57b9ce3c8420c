"""Times a model's pipeline in one process, with no Ray and no HTTP. It runs as a script, against any checkout.

It reads a model and rounds of questions as JSON, and writes each round's measures. A round's are asked at once.
"""

import asyncio
import json
import os
import statistics
import sys
import time

import torch

from ray_omni import AudioDelta, Message, Request, Sampling
from ray_omni.local import open_pipeline

TOKENS = 32
FRAMES = 100


async def _timed(model: str, rounds: list[list[str]]) -> list[dict[str, float]]:
    async def first_audio_s(question: str) -> float:
        thinker, talker = (Sampling(temperature=0, max_tokens=count, ignore_eos=True) for count in (TOKENS, FRAMES))
        request = Request([Message("user", question)], speak=True, thinker=thinker, talker=talker)
        arrivals = [time.perf_counter() async for event in pipeline.stream(request) if isinstance(event, AudioDelta)]
        return arrivals[0] - started

    measures = []
    async with open_pipeline(model) as pipeline:
        for questions in rounds:
            started = time.perf_counter()
            firsts = await asyncio.gather(*map(first_audio_s, questions))
            measures.append({"job_s": time.perf_counter() - started, "first_audio_s": statistics.median(firsts)})
    return measures


def main() -> None:
    """The first round only warms up. The number of threads is whichever gives the shortest jobs."""
    model, rounds = json.load(sys.stdin)
    trials = []
    for threads in {1, os.cpu_count() or 1}:
        torch.set_num_threads(threads)
        trials.append(asyncio.run(_timed(model, rounds))[1:])
    json.dump(min(trials, key=lambda trial: statistics.median(own["job_s"] for own in trial)), sys.stdout)


if __name__ == "__main__":
    main()
