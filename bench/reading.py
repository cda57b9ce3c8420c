"""python -m bench.reading: the CPU default reads a long text aloud, streamed.

Exits 1 if memory grows with the text, the thinker computes anything, or the speech does not end as the text does.
"""

import argparse
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import httpx
import numpy as np

from bench import servers
from ray_omni.cli.options import DEFAULT_MODEL
from ray_omni.load import Trace
from ray_omni.media.encode import PCM_RATE, encode

_ENDING = "And that is the end of this very long story."
_TAIL_BYTES = 2 * PCM_RATE * 4
#: Memory in the last quarter of the reading, over that in the second. The first is left for warming up.
_MOST_GROWTH = 1.02


def prose(words: int) -> str:
    """The plain sentences of Python's language reference, which every installation has."""
    sentences = re.findall(r"(?<=\. )[A-Z][a-z ,]{20,300}\.", " ".join(" ".join(topics.values()).split()))
    return " ".join([*np.resize(" ".join(sentences).split(), words - len(_ENDING.split())), _ENDING])


def read_aloud(url: str, text: str) -> tuple[Trace, bytes]:
    """When each piece of sound came, and the last seconds of it."""
    trace = Trace()
    tail = b""
    started = time.perf_counter()
    with httpx.stream(
        "POST", f"{url}/v1/audio/speech", json={"input": text, "response_format": "pcm"}, timeout=60
    ) as reply:
        for piece in reply.raise_for_status().iter_bytes():
            trace.audio.append((time.perf_counter() - started, len(piece) / 2 / PCM_RATE))
            tail = (tail + piece)[-_TAIL_BYTES:]
    trace.end = time.perf_counter() - started
    return trace, tail


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.reading", description=__doc__)
    parser.add_argument("--words", type=int, default=20_000)
    text = prose(parser.parse_args().words)
    with servers.ray_omni(DEFAULT_MODEL) as server, ThreadPoolExecutor(1) as threads:
        (warmed,) = server.replicas("thinker")
        memory = [server.memory_mb()]
        reading = threads.submit(read_aloud, server.url, text)
        while not reading.done():
            time.sleep(5)
            memory.append(server.memory_mb())
        trace, tail = reading.result()
        computed = server.replicas("thinker")[0]["computed_tokens"] - warmed["computed_tokens"]
        sound = encode(np.frombuffer(tail, "<i2") / 32768, PCM_RATE, "wav")
        heard = httpx.post(f"{server.url}/v1/audio/transcriptions", files={"file": sound}, timeout=60).json()["text"]
    quarters = [max(quarter) for quarter in np.array_split(memory, 4)]
    minutes = sum(seconds for _, seconds in trace.audio) / 60
    print(f"{len(text.split()):,} words, {len(text):,} characters, {minutes:.0f} min of speech")
    print(", ".join(f"{name} {value:.3g}" for name, value in trace.measures().items()))
    print(
        f"memory, MB: {memory[0]:.0f} before, then at most {', '.join(f'{most:.0f}' for most in quarters)} by quarter"
    )
    print(f"the thinker computed {computed} tokens, and the speech ends: {heard}")
    sys.exit(bool(computed or quarters[3] > _MOST_GROWTH * quarters[1] or "long story" not in heard.lower()))


if __name__ == "__main__":
    main()
