"""How many calls one ingress replica can carry. All their frames pass through one thread."""

import functools
import json
import time

import numpy as np

from ray_omni.api.realtime.schema import Append
from ray_omni.api.reply_fields import b64
from ray_omni.media.encode import PCM_RATE
from ray_omni.media.fetch import read_inline
from ray_omni.media.turns import InputBuffer, TurnRules
from ray_omni.schemas.body import load_json, parse

_FRAMES_PER_SECOND = 50
#: What a call costs in all, over what `measured_call_limit` times. `python -m bench calls` gives the whole cost.
_WHOLE_COST = 1.4
#: The rest of the thread is for the calls' answers, and for other requests.
_BUSY_SHARE = 0.7


@functools.cache
def measured_call_limit() -> int:
    """Time a second of a silent call, at its best of a few. The thread's own clock leaves out busy neighbours."""
    # The hiss is loud enough that the voice detector must score it.
    hiss = np.random.default_rng(0).normal(0, 100, PCM_RATE // _FRAMES_PER_SECOND).astype("<i2")
    event = json.dumps({"audio": b64(hiss.tobytes())}).encode()
    buffer = InputBuffer("pcm", max_seconds=60)
    rules = TurnRules(threshold=0.5, padding_s=0.3, silence_s=0.5)

    def cpu_seconds() -> float:
        started = time.thread_time()
        for _ in range(_FRAMES_PER_SECOND):
            buffer.append(read_inline(parse(Append, load_json(event)).audio), rules)
        return time.thread_time() - started

    cores_per_call = _WHOLE_COST * min(cpu_seconds() for _ in range(6))
    return max(int(_BUSY_SHARE / cores_per_call), 1)
