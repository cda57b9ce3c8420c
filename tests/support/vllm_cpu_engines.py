"""Settings that run vLLM on a CPU, requests with every kind of media, and a loop that drives an engine."""

from dataclasses import dataclass, field

import numpy as np
import psutil
import torch

from ray_omni.engines.base import EngineSpec
from ray_omni.engines.settings import ThinkerSettings
from ray_omni.engines.vllm.engine import VllmEngine
from ray_omni.media.items import Audio, Image, Video
from ray_omni.pipeline.protocol.request import Message

#: Small enough for prompts to be chunked, and for a few requests to fill the cache.
SMALL = {"kv_cache_tokens": 512, "max_requests": 4, "max_batch_tokens": 40}


def thinker(worker="Worker", **keys):
    """A `stages.thinker` block."""
    vllm_args = {
        "worker_cls": f"tests.support.vllm_cpu.{worker}",
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
        "kv_cache_memory_bytes": 2**26,
    }
    return {"engine": "vllm", "threads": 1, "vllm_args": vllm_args, **SMALL, **keys}


def start(model, capture_layer, dtype=torch.float32, samples=(), **keys):
    pool = ThinkerSettings(**thinker(**{"gpus": 0, **keys}))
    return VllmEngine(
        EngineSpec(str(model), dtype, torch.device("cpu"), pool, pool, capture_layer, media_samples=samples)
    )


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def messages(kind, seed=0, fps=1):
    """The same kind gives the same tokens, and the seed changes what is behind the placeholders."""
    random = np.random.default_rng(seed)

    def sound(seconds):
        return Audio(random.uniform(-0.5, 0.5, int(16_000 * seconds)).astype("float32"), 16_000)

    def pixels(*shape):
        return random.integers(0, 256, (*shape, 3), dtype="uint8")

    parts = {
        "text": lambda: [f"{seed}: tell me a story that goes on for a good while"],
        "audio": lambda: [sound(0.6), "and", sound(2.3)],
        "image": lambda: [Image(pixels(96, 128)), "what is it that you see here?"],
        "video": lambda: [Video(pixels(4, 64, 64), fps), "and what goes on here?"],
        "video with sound": lambda: [Video(pixels(4, 64, 64), fps, sound(3)), Image(pixels(64, 64))],
    }
    return [Message("user", parts[kind]())]


KINDS = ("text", "audio", "image", "video", "video with sound")


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    hidden_states: list = field(default_factory=list)
    prefilled: dict | None = None
    error: Exception | None = None


class Run:
    """Adds requests, and removes each after `count` tokens, as the thinker stage does."""

    def __init__(self, engine, generations, count=8):
        self.engine, self.count = engine, count
        self.masks = dict
        self.before = engine.stats()
        self.results, self.open = {}, []
        for generation in generations:
            self.add(generation)

    def add(self, generation):
        self.results[generation.key] = Result()
        self.open.append(generation.key)
        self.engine.add(generation)

    def step(self, keys):
        for output in self.engine.step(list(keys), self.masks()):
            assert output.key in keys, "a stalled request moved"
            result = self.results[output.key]
            result.tokens += [] if output.token is None else [output.token]
            result.hidden_states += [] if output.hidden_states is None else output.hidden_states.unbind()
            result.prefilled, result.error = output.prefilled, output.error
            if len(result.tokens) == self.count or output.prefilled or output.error:
                self.engine.remove(output.key)
                self.open.remove(output.key)

    def finish(self, keys=None):
        for _ in range(1000):
            if not (moving := [key for key in self.open if keys is None or key in keys]):
                return self.results
            self.step(moving)
        raise AssertionError(f"{moving} never finished")

    def counted(self, name):
        return self.engine.stats()[name] - self.before[name]
