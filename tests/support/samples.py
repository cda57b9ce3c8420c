"""Prompts and requests for the tiny checkpoints."""

from dataclasses import replace

import numpy as np

from ray_omni import Audio, Image, Message, Request, Sampling, Video


def clip(seconds=1.3, seed=0):
    """Noise over a rising tone, on the 16-bit grid so that a WAV file holds it exactly."""
    time = np.arange(round(16_000 * seconds)) / 16_000
    wave = 0.3 * np.sin(2 * np.pi * (200 + 90 * seed) * time * (1 + time))
    wave += 0.05 * np.random.default_rng(seed).standard_normal(len(time))
    return Audio((np.round(wave * 32768) / 32768).astype(np.float32), 16_000)


def picture(seed=0, height=70, width=100):
    return Image(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def film(seed=0, frames=4, fps=2.0, sound=False):
    pixels = np.random.default_rng(seed).integers(256, size=(frames, 48, 64, 3), dtype=np.uint8)
    return Video(pixels, fps, clip(frames / fps, seed) if sound else None)


PROMPTS = {
    "text": [Message("user", "Tell me about the sea.")],
    "audio": [Message("user", [clip(), "What is this?"])],
    "image": [Message("user", ["Describe ", picture(), " please."])],
    "turns": [
        Message("system", "Be brief."),
        Message("user", [picture(1), "Hello"]),
        Message("assistant", "Hi there."),
        Message("user", ["And this?", clip(seed=1)]),
    ],
    "video": [Message("user", [film(), "What happens?"])],
    "video_with_sound": [Message("user", [film(1, frames=6, sound=True), "What is said?"])],
    "several": [
        Message("user", [clip(2.2, 2), picture(2), "or", clip(1.137, 3), picture(3, 40, 40), film(2, fps=0.7)])
    ],
}


def greedy(prompt="text", tokens=8, frames=14, *, voice=None, **thinker):
    """`prompt` is a name in `PROMPTS`, a list of messages, or a question. No `frames` asks for text alone."""
    messages = prompt if isinstance(prompt, list) else PROMPTS.get(prompt, [Message("user", prompt)])
    return Request(
        messages,
        speak=bool(frames),
        voice=voice,
        thinker=Sampling(temperature=0, max_tokens=tokens, **thinker),
        talker=Sampling(temperature=0, max_tokens=frames or None),
        vocoder=Sampling(seed=7),
        return_codes=True,
    )


def seeded(prompt="text", tokens=8, frames=14, *, seed=1):
    """Every setting is spelled out, so that the reference can score the draws."""
    return Request(
        greedy(prompt).messages,
        speak=bool(frames),
        thinker=Sampling(temperature=0.8, top_k=40, top_p=0.95, repetition_penalty=1.1, max_tokens=tokens, seed=seed),
        talker=Sampling(temperature=0.9, top_k=40, top_p=0.9, max_tokens=frames or None, seed=seed + 1000),
        vocoder=Sampling(seed=seed + 2000),
        return_codes=True,
    )


def varied(count):
    """Different prompts, lengths, modalities and ways of sampling."""
    prompts = ["audio", "image", "turns"] + [f"Question {n}: " + "why? " * (n % 7 * 3) for n in range(count)]
    return [
        seeded(prompt, 5 + n % 9, 0 if n % 5 == 4 else 6 + 3 * (n % 6), seed=n)
        if n % 2
        else greedy(prompt, 4 + n % 11, 0 if n % 5 == 4 else 5 + 2 * (n % 8))
        for n, prompt in enumerate(prompts[:count])
    ]


def endless(prompt="text", tokens=20_000, frames=20_000, make=greedy):
    """Neither stage stops before its limit, which by default is further than any test lets it run."""
    request = make(prompt, tokens, frames)
    thinker, talker = (replace(stage, ignore_eos=True) for stage in (request.thinker, request.talker))
    return replace(request, thinker=thinker, talker=talker)
