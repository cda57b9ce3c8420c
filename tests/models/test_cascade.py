"""The cascade's parts: chat models of several shapes, and the two halves of Piper."""

import asyncio
import os

import numpy as np
import pytest
import torch
import transformers

from ray_omni import BadRequest, Message, Request, Sampling
from ray_omni.loading.onnx import load_onnxruntime
from ray_omni.models.piper import halves
from ray_omni.models.piper.voice_file import VoiceFile
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.stages.pauses import split_at_pauses
from ray_omni.stages.recogniser import SAMPLE_RATE, Recogniser
from ray_omni.stages.streams import CODES
from tests.support.chat_models import GROUPED, tiny_engine, write
from tests.support.hearing import CPU_DEFAULT, word_error_rate
from tests.support.rig import Rig
from tests.support.samples import greedy, picture

SHAPES = {
    "llama": GROUPED,
    "llama with biases": GROUPED | {"attention_bias": True, "mlp_bias": True},
    "llama with YaRN": GROUPED | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}},
    "qwen2": GROUPED | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": GROUPED,
    "qwen3_moe": GROUPED | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": GROUPED | {"sliding_window": 9},
    "gemma3_text": GROUPED | {"sliding_window": 9},
    "phi3": GROUPED,
    "gpt2": {},
}


PROMPTS = [list(range(3, 40)), [7, 8, 9], list(range(100, 120))]


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_chat_models_of_any_shape_match_transformers(tmp_path, shape, stored):
    model, engine = tiny_engine(tmp_path, shape.partition(" ")[0], SHAPES[shape], stored=stored)
    if engine.model.decoder.kernels_only:
        assert engine.model.head.weight.dtype == engine.model.embeddings.dtype == stored
    for prompt, answer in zip(PROMPTS, write(engine, PROMPTS), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=None)
        assert answer == expected[0, len(prompt) :].tolist()


def test_long_audio_is_cut_at_pauses_with_nothing_dropped():
    samples = torch.randn(70 * SAMPLE_RATE)
    for second in (20, 41, 60):
        samples[second * SAMPLE_RATE :][: SAMPLE_RATE // 2] = 0
    windows = split_at_pauses(samples, SAMPLE_RATE, Recogniser.window_s)
    assert torch.equal(torch.cat(windows), samples) and len(windows) == 4
    assert not any(window[-100:].any() for window in windows[:-1])


def vocode(voice, latents):
    return halves.vocoder_half(voice.file(".onnx"), 1)(latents, speaker=0)[0]


@pytest.mark.slow
def test_pipers_halves_equal_the_whole():
    voice, ids = VoiceFile("en_US-ljspeech-medium"), np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    given = {"input": ids, "input_lengths": np.array([15]), "scales": np.array([0, 1, 0], np.float32)}
    (whole,) = load_onnxruntime().InferenceSession(voice.file(".onnx")).run(None, given)
    noises = np.ones((1, 2, 3), np.float32), np.ones((1, 192, 3), np.float32)
    latents, _ = halves.talker_half(voice.file(".onnx"), 1)(*given.values(), *noises, speaker=0)
    np.testing.assert_allclose(vocode(voice, latents), whole, rtol=0, atol=1e-5)


@pytest.mark.slow
async def test_the_cpu_default_in_process():
    rig, utterances = Rig(CPU_DEFAULT), []

    def keep_latents(address, message):
        if isinstance(message, Chunk) and message.stream == CODES and len(message.items):
            utterances.append(message.items[:, :-2].T[None].numpy())
        return [message]

    rig.tamper = keep_latents
    text = "Well, the quick brown fox jumps over the lazy dog near the quiet river bank today."
    first = await rig.one(Request(say=text, speak=True, seed=1))
    one_piece = np.concatenate([vocode(VoiceFile(rig.info.voices[0]), latents).flatten() for latents in utterances])
    assert len(utterances) > 1 and not rig.stage("thinker").stats()["computed_tokens"]
    assert (first.text, first.token_ids) == (text, rig.family.thinker.chat.tokenize(text))
    np.testing.assert_allclose(first.audio.samples, one_piece, rtol=0, atol=1e-4)

    again, other, silent, cut, refused = await rig.run(
        Request(say=text, speak=True, seed=1),
        Request(say=text, speak=True, seed=2),
        Request(say="( ... )", speak=True),
        Request(say=text, speak=True, talker=Sampling(max_tokens=50)),
        Request([Message("user", ["See", picture()])]),
    )
    np.testing.assert_allclose(again.audio.samples, first.audio.samples, rtol=0, atol=1e-4)
    assert not np.array_equal(other.audio.samples[:9000], first.audio.samples[:9000]) and silent.audio is None
    assert (len(cut.audio.samples), cut.finish_reason) == (50 * 256, "length")
    assert isinstance(refused, BadRequest) and refused.param == "messages[0].content[1]"

    rig.held = {"listener"}
    hearing = asyncio.ensure_future(rig.transcribe(first.audio))
    await rig.until(lambda: rig.workers["listener"].report()["leases"])
    await rig.idle(5)
    rig.crash("listener")
    rig.held = set()
    await rig.until(hearing.done)
    assert rig.failovers["listener"] == 1 and word_error_rate(text, hearing.result()) < 0.1

    reply = await rig.one(greedy("Name three rivers.", 20, 0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(CPU_DEFAULT)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Name three rivers."}], add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(CPU_DEFAULT, dtype=torch.float32)
    assert (
        reply.token_ids
        == model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, reply.prompt_tokens :].tolist()
    )


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@torch.inference_mode()
def test_int8_computes_exactly_what_its_rounded_weights_do(tmp_path, model_type):
    model, engine = tiny_engine(tmp_path, model_type, SHAPES[model_type], "int8")
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith(("embed_tokens.weight", "gate.weight")):
            step = weight.abs().amax(-1, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)
    assert engine.model.head.quantization == "int8"
    for prompt, answer in zip(PROMPTS, write(engine, PROMPTS), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=None)
        assert answer == expected[0, len(prompt) :].tolist()


@pytest.mark.slow
def test_a_voices_graph_is_cut_once_and_needs_no_cache(tmp_path, monkeypatch):
    voice, latents = (
        VoiceFile("en_US-john-medium"),
        np.random.default_rng(0).normal(size=(1, 192, 4)).astype(np.float32),
    )
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    uncached = vocode(voice, latents)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    vocode(voice, latents)
    monkeypatch.delattr(halves, "_load_graph")
    np.testing.assert_array_equal(vocode(voice, latents), uncached)
