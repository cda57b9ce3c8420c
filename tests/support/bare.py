"""The Qwen3 models' speech stages with no pipeline around them. They need neither Ray nor the media libraries."""

import torch
import transformers

from ray_omni import Sampling
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.settings import EngineSettings
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen3_omni.stages import build_talker, build_vocoder
from ray_omni.models.qwen3_tts import codec, prompts, talker
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.messages import Chunk, Failed, Job
from ray_omni.stages.reader import READING, ReaderParams
from ray_omni.stages.streams import AUDIO, CODES, SPEECH_TEXT
from ray_omni.stages.talker import TalkerParams
from ray_omni.stages.vocoder import VocoderParams

#: As the talker samples by default, and for a fixed number of frames.
SPEAKING = {"temperature": 0.9, "top_k": 50, "repetition_penalty": 1.05, "ignore_eos": True}


def is_tts(folder):
    return Checkpoint(str(folder)).json("config.json")["model_type"] == "qwen3_tts"


def speech_stage(folder, name, device, dtype, *, graphs=True, requests=1, positions=256):
    pool = EngineSettings(
        cuda_graphs=graphs,
        max_requests=requests,
        kv_cache_tokens=requests * positions,
        max_batch_tokens=512,
        prefix_caching=True,
    )
    checkpoint, replica = Checkpoint(str(folder)), Replica(PoolId(name), pool, torch.device(device), dtype)
    if is_tts(folder):
        return (talker.build_talker if name == "talker" else codec.build_vocoder)(checkpoint, replica)
    build = build_talker if name == "talker" else build_vocoder
    return build(checkpoint, transformers.AutoConfig.from_pretrained(folder), replica)


def ask_talker(stage, folder, key, frames, **sampling):
    settings, outputs = Sampling(**SPEAKING | sampling, seed=key, max_tokens=frames), {CODES: [""]}
    if is_tts(folder):
        checkpoint = Checkpoint(str(folder))
        prompt = prompts.opening(checkpoint.json("config.json"), prompts.TextReader(checkpoint), "", None, [3000])
        params, outputs = ReaderParams(prompt, settings, 200, text_first=False), outputs | {READING: []}
    else:
        config = transformers.AutoConfig.from_pretrained(folder)
        params = TalkerParams(Prompt([config.im_start_token_id, config.assistant_token_id, 198]), 9, settings, "Ethan")
    stage.add(Job(str(key), str(key), "", params, outputs, [SPEECH_TEXT]))
    text = [[(7 * key + n) % 250, str(key % 10)] for n in range(frames)]
    stage.feed(Chunk(str(key), SPEECH_TEXT, 0, text, "stop", frames))


def ask_vocoder(stage, key, codes, lead_in=()):
    stage.add(Job(str(key), str(key), "", VocoderParams("Ethan", 0, list(lead_in)), {AUDIO: [""]}, [CODES]))
    stage.feed(Chunk(str(key), CODES, 0, codes, "stop", len(codes)))


def step(stage):
    """The chunks that it made."""
    messages = stage.step()[""]
    assert not any(isinstance(message, Failed) for message in messages), messages
    return [message for message in messages if isinstance(message, Chunk)]


def finish(stage):
    """Each request's frames or samples, in the order that they were asked for."""
    made = {key: [] for key in stage.tasks}
    while stage.tasks:
        for chunk in step(stage):
            made[chunk.key] += chunk.items.tolist() if torch.is_tensor(chunk.items) else chunk.items
    return list(made.values())
