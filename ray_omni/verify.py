"""`ray-omni verify`: a few prompts through the pipeline, then through a reference, forced along the same choices."""

import asyncio
import gc
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers

from ray_omni.config import parse_config
from ray_omni.engines.settings import EngineSettings
from ray_omni.engines.torch.sampler import plan_draws
from ray_omni.engines.torch.text_engine import TorchEngine
from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels.sampling import penalise
from ray_omni.local import open_pipeline
from ray_omni.models import open_family
from ray_omni.models.chat_family import ChatFamily
from ray_omni.models.family import Family
from ray_omni.models.qwen.family import QwenFamily
from ray_omni.models.qwen.speech import SAMPLE_RATE
from ray_omni.models.qwen3_tts import reference as qwen_tts
from ray_omni.models.qwen3_tts.family import Qwen3Tts, Qwen3TtsFamily
from ray_omni.models.reference import Choice, decibels
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Audio, Image, Message, Part, Request, Sampling, Video
from ray_omni.pipeline.settings import Settings
from ray_omni.pipeline.worker.stage import Stage
from ray_omni.stages.frames import FrameStage
from ray_omni.stages.thinker import ThinkerStage

#: In float32, how far below the reference's best score a choice may be.
NEAR_TIE = 1e-4
#: In lower precision, the error that three steps in four stay within, relative to the spread of the logits. Not all
#: steps, since rounding can send a token to another expert.
_ROUNDING = 0.1
_FLOAT32_DECIBELS, _ROUNDED_DECIBELS = 40, 15
_TOKENS, _SPEECH_SECONDS, _READING_FRAMES = 16, 2, 25
#: Every stage shares one device here, so none may take all of its memory.
_KV_CACHE_TOKENS = 2048

Logits = dict[str, list[torch.Tensor]]


@dataclass(frozen=True)
class Finding:
    prompt: str
    part: str
    agrees: bool
    detail: str


def verify(args: Mapping[str, Any], device_name: str | None = None) -> Iterator[Finding]:
    """The two are loaded one after the other, so the device needs room for only one."""
    transformers.logging.set_verbosity_error()
    config, device = parse_config(args), _find_device(device_name)
    family = open_family(config)
    if not isinstance(family, ChatFamily | Qwen3TtsFamily):
        raise ConfigError(f"model: {config.model} has no thinker, and no other reference to compare with")
    family.check()
    dtype = family.dtype_on(device)
    requests = _requests(family) if isinstance(family, ChatFamily) else _readings(family.speaker)
    exact = dtype == torch.float32 and not (isinstance(family, ChatFamily) and family.thinker.quantization)
    results = asyncio.run(_run_pipeline(_with_small_caches(family), device, list(requests.values())))
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
    followed = _follow(family, device, [(r, reply) for r, (reply, _) in zip(requests.values(), results, strict=True)])
    for name, (reply, logits), (choices, whole) in zip(requests, results, followed, strict=True):
        parts: dict[str, list[Choice]] = defaultdict(list)
        for choice in choices:
            parts[choice.part].append(choice)
        made = {"thinker": len(reply.token_ids), "talker": len(reply.codes)}
        made["predictor"] = sum(len(frame) - 1 for frame in reply.codes)
        for part, count in made.items():
            if count != len(parts[part]):
                yield Finding(name, part, False, f"{count} choices, but the reference ends after {len(parts[part])}")
            elif count:
                yield Finding(name, part, *_compare_choices(parts[part], logits.get(part, [])[:count], exact))
        if whole is not None and reply.audio:
            least = _FLOAT32_DECIBELS if dtype == torch.float32 else _ROUNDED_DECIBELS
            yield Finding(name, "vocoder", *_compare_sound(reply.audio, whole, least))


def _follow(
    family: ChatFamily | Qwen3TtsFamily, device: torch.device, cases: list[tuple[Request, Reply]]
) -> Iterator[tuple[list[Choice], Audio | None]]:
    """The reference's choices along each reply, and its sound."""
    if isinstance(family, Qwen3TtsFamily):
        yield from qwen_tts.follow([(family.checkpoint, *case) for case in cases], str(device), family.dtype_on(device))
        return
    reference = family.reference(device)
    for request, reply in cases:
        # transformers cannot speak an empty answer.
        choices = reference.follow(replace(request, speak=bool(reply.codes)), reply)
        yield choices, Audio(reference.waveform(request, reply.codes), SAMPLE_RATE) if reply.codes else None


def _find_device(name: str | None) -> torch.device:
    try:
        return torch.empty(1, device=name or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError, ImportError):
        raise ConfigError(f"--device: torch cannot use {name} here") from None


def _sweep(rate: int) -> Audio:
    time = np.arange(2 * rate) / rate
    return Audio((0.3 * np.sin(1500 * time * (1 + time))).astype(np.float32), rate)


def _readings(model: Qwen3Tts) -> dict[str, Request]:
    """Both ways of giving a text, and for a model that clones, both ways of giving a clip."""
    talker = Sampling(temperature=0, max_tokens=_READING_FRAMES, ignore_eos=True)
    # Tokenizers differ in whether they cut a word at a capital letter.
    text = "Tell me about the sea, and then about my iPhone."
    request = Request(say=text, speak=True, language="English", talker=talker, return_codes=True)
    if model.task_type == "Base":
        # A pure tone leaves most of the mel bands to rounding.
        hiss = np.random.default_rng(0).normal(0, 0.01, 2 * SAMPLE_RATE).astype(np.float32)
        request = replace(request, ref_audio=Audio(_sweep(SAMPLE_RATE).samples + hiss, SAMPLE_RATE), ref_text="A rise.")
    else:
        request = replace(request, instructions="A calm, low voice.", voice=next(iter(model.speakers.values()), None))
    requests = {name: replace(request, non_streaming_mode=name == "whole") for name in ("whole", "pieces")}
    return requests | ({"vector": replace(request, x_vector_only_mode=True)} if request.ref_audio else {})


def _requests(family: ChatFamily) -> dict[str, Request]:
    sweep = _sweep(16_000)
    stripes = (np.indices((4, 112, 140, 3)).T @ np.array([40, 3, 5, 90])).T.astype(np.uint8)
    prompts = {
        "text": [Message("user", "Tell me about the sea.")],
        "turns": [Message("user", "Name a river."), Message("assistant", "The Nile."), Message("user", "Describe it.")],
    }
    media: dict[str, Part] = {"audio": sweep, "image": Image(stripes[0]), "video": Video(stripes, 2.0, sweep)}
    speak, frames = False, 1
    # Of a cascade, only the thinker has a reference.
    if isinstance(family, QwenFamily):
        prompts |= {kind: [Message("user", [item, "Describe this in detail."])] for kind, item in media.items()}
        # Given outright, since the reference is not asked to speak an empty answer.
        prompts = {name: list(family.speaking_messages(messages)) for name, messages in prompts.items()}
        speak, frames = family.speaks, round(_SPEECH_SECONDS * SAMPLE_RATE / family.frame_samples())
    thinker = Sampling(temperature=0, repetition_penalty=1, max_tokens=_TOKENS)
    talker = Sampling(temperature=0, max_tokens=frames, ignore_eos=True)
    return {
        name: Request(
            messages, speak=speak, thinker=thinker, talker=talker, vocoder=Sampling(seed=0), return_codes=True
        )
        for name, messages in prompts.items()
    }


def _with_small_caches(family: Family) -> Settings:
    engines = {pool.id: pool.settings for pool in family.pools.values() if isinstance(pool.settings, EngineSettings)}
    sizes = {pool: own.kv_cache_tokens or _KV_CACHE_TOKENS for pool, own in engines.items()}
    return family.settings.with_pool_key("kv_cache_tokens", sizes)


async def _run_pipeline(config: Settings, device: torch.device, requests: list[Request]) -> list[tuple[Reply, Logits]]:
    """One request at a time, so that each row of logits is that request's."""
    async with open_pipeline(config, str(device)) as pipeline:
        logits: Logits = {pool: [] for pool in pipeline.workers}
        for pool, worker in pipeline.workers.items():
            _record_logits(worker.stage, logits[pool])
        results = []
        for request in requests:
            reply = await pipeline.generate(request)
            results.append((reply, {pool: [row.cpu() for row in rows] for pool, rows in logits.items()}))
            for rows in logits.values():
                rows.clear()
        return results


def _record_logits(stage: Stage, rows: list[torch.Tensor]) -> None:
    """vLLM and the code predictor keep their logits to themselves, so those are judged by their choices."""

    owner = stage.engine if isinstance(stage, ThinkerStage) else stage
    if isinstance(owner, FrameStage | TorchEngine):
        sampler = owner.sampler

        def record(logits: torch.Tensor, samplings: Any, histories: Any, positions: Any) -> torch.Tensor:
            # With the penalties, as transformers' scores are.
            size, device = logits.shape[1], logits.device
            history = upload(histories[0].as_row(positions[0], size)[None], device)
            rows.append(penalise(logits, plan_draws(samplings, positions, size, device, [0]), history)[0])
            return sampler(logits, samplings, histories, positions)

        owner.sampler = record  # type: ignore[assignment]
        # The worker must have every token before the next step, to know its history.
        owner.runner.looks_ahead = False


def _compare_choices(choices: Sequence[Choice], logits: Sequence[torch.Tensor], exact: bool) -> tuple[bool, str]:
    errors = [_error(choice, logits[index] if logits else None) for index, choice in enumerate(choices)]
    typical = statistics.quantiles(errors, method="inclusive")[2] if len(errors) > 1 else errors[0]
    others = [choice for choice in choices if not choice.shortfall <= NEAR_TIE]
    detail = f"{len(choices) - len(others)} of {len(choices)} choices the same"
    detail += f", {'logit' if logits else 'choice'} error {typical:.1e}"
    if others:
        unit = "token" if others[0].part == "thinker" else "frame"
        detail += f", first other at {unit} {others[0].position} ({others[0].shortfall:.2g} below the best)"
    return typical <= _ROUNDING and not (exact and others), detail


def _error(choice: Choice, ours: torch.Tensor | None) -> float:
    """In standard deviations of the reference's logits."""
    allowed = choice.scores.isfinite() if ours is None else choice.scores.isfinite() & ~ours.isneginf()
    theirs = choice.scores[allowed]
    return float((choice.shortfall if ours is None else (ours[allowed] - theirs).std()) / theirs.std())


def _compare_sound(ours: Audio, whole: Audio, least_decibels: float) -> tuple[bool, str]:
    if ours.sample_rate != whole.sample_rate:
        return False, f"{ours.sample_rate} Hz, but the reference has {whole.sample_rate} Hz"
    if len(ours.samples) != len(whole.samples):
        return False, f"{len(ours.samples)} samples, but a one-piece decode has {len(whole.samples)}"
    level = decibels(whole.samples, ours.samples)
    return level >= least_decibels, f"{level:.0f} dB from a one-piece decode"
