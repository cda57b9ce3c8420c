"""What is too long is refused before it costs much, and what is only long gets through."""

import asyncio
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch

from ray_omni import Audio, BadRequest, Message, Request, Video
from ray_omni.common.errors import ContextOverflow
from ray_omni.models.shared.qwen_omni import frontend
from ray_omni.models.shared.qwen_omni.prompts import PromptWriter
from ray_omni.pipeline.worker import stage
from tests.support.rig import CPU, Rig, family_of, prompt_of
from tests.support.samples import clip, film, greedy, picture


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux caps a process's data")
def test_huge_inputs_stay_under_a_cap_on_memory(qwen3, pytestconfig):
    code = f"""
import numpy as np, psutil, pytest, resource, torch
from tests.support.rig import family_of
from tests.support.samples import PROMPTS
from ray_omni import Audio, BadRequest, Message, Request, Video
torch.set_num_threads(1)
plan = family_of({str(qwen3)!r}, stages=dict(thinker=dict(max_video_tokens=30_000))).frontend().plan
plan(Request(PROMPTS["several"]))
warm = psutil.Process().memory_info().data

def cap(megabytes):
    resource.setrlimit(resource.RLIMIT_DATA, (warm + megabytes * 10**6, resource.RLIM_INFINITY))

cap(100)
text = "hello world " * 170_000
for request in Request([Message("user", text)]), Request(say=text, speak=True):
    with pytest.raises(BadRequest, match="at least"):
        plan(request)
cap(400)  # The samples themselves take 346 MB.
with pytest.raises(BadRequest, match="at least"):
    plan(Request([Message("user", [Audio(np.zeros(1800 * 16_000, "float32"), 16_000) for _ in range(3)])]))
cap(600)  # 100 s at 360p. The frames themselves take 138 MB.
assert plan(Request([Message("user", [Video(np.ones((200, 360, 640, 3), "uint8"), 2)])])).prompt_tokens > 20_000
"""
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True)


def test_a_text_of_many_characters_and_few_tokens_is_not_refused(qwen3):
    family = family_of(qwen3)
    count = family.thinker.chat.context - 100
    assert len(prompt_of(family, [Message("user", "assistant" * count)]).token_ids) > count


def test_too_much_sound_is_refused_before_any_features_are_made(qwen):
    silence = Audio(np.zeros(1800 * 8000, "float32"), 8000)
    with mock.patch.object(PromptWriter, "_audio_items") as hear, pytest.raises(ContextOverflow):
        prompt_of(family_of(qwen), [Message("user", [silence] * 3)])
    hear.assert_not_called()


def test_too_much_video_is_refused_before_any_features_are_made(qwen):
    video = Video(np.broadcast_to(np.uint8(0), (1200, 360, 640, 3)), 2)
    with mock.patch.object(PromptWriter, "_picture_cells") as see, pytest.raises(ContextOverflow):
        prompt_of(family_of(qwen, stages={"thinker": {"max_video_tokens": 10**6}}), [Message("user", [video])])
    see.assert_not_called()


@pytest.mark.parametrize(("frames", "side"), [(8, 400), (8, 30), (9, 400), (61, 200)])
def test_a_large_video_is_scaled_to_its_bound_and_keeps_its_length_in_time(qwen, frames, side):
    video = Video(np.zeros((frames, side, side, 3), "uint8"), 0.5)
    bounded = family_of(qwen, stages={"thinker": {"max_video_tokens": 320}})
    (prompt, free) = (prompt_of(family, [Message("user", [video])]) for family in (bounded, family_of(qwen)))
    (item,), (whole,) = prompt.media, free.media
    assert 128 <= len(item.indices) <= 320 < len(whole.indices)
    assert len(item.indices) == bounded.thinker.writer._picture_tokens(video)
    last, true_last = (own.positions[0, media.indices[-1]] for own, media in ((prompt, item), (free, whole)))
    assert last == true_last if frames < 10 else true_last * (1 - 1 / item.grid[0]) <= last <= true_last


def test_a_large_image_is_scaled_to_its_bound(qwen):
    family = family_of(qwen, stages={"thinker": {"max_image_tokens": 20}})
    (item,) = prompt_of(family, [Message("user", [picture(0, 900, 333)])]).media
    assert 14 <= len(item.indices) == family.thinker.writer._picture_tokens(picture(0, 900, 333)) <= 20


@pytest.mark.parametrize(
    "part", [clip(72.3), Video(np.random.default_rng(0).integers(0, 255, (40, 64, 64, 3), "uint8"), 2)]
)
@torch.inference_mode()
def test_long_media_are_encoded_in_slices_as_they_would_be_in_one_piece(qwen, part, monkeypatch):
    family = family_of(qwen)
    encode = family.build_stage("thinker", CPU).engine.model.encode
    (item,) = prompt_of(family, [Message("user", [part])]).media
    assert len(list(item.slices())) > 1
    sliced = encode(item)
    monkeypatch.setattr(type(item), "slices", lambda self: [self])
    torch.testing.assert_close(sliced, encode(item), atol=1e-4, rtol=1e-4)


def test_qwen25_gets_its_trained_system_prompt_when_it_speaks_and_has_none(qwen25):
    family = family_of(qwen25)

    def prompt(*messages, speak=True):
        plan = family.frontend().plan(Request([*messages, Message("user", "Hi")], speak=speak))
        return family.thinker.chat.tokenizer.decode(plan.work["thinker"].params.prompt.token_ids)

    assert prompt().startswith("<|im_start|>system\nYou are Qwen, a virtual human")
    assert "Qwen" not in prompt(speak=False) + prompt(Message("system", "Be brief."))


@pytest.mark.parametrize("part", [picture(), picture(0, 900, 333), film(frames=1), film(frames=16), film(frames=35)])
def test_pictures_are_counted_and_prepared_as_the_processor_would_in_one_piece(qwen, part):
    family = family_of(qwen)
    (item,) = prompt_of(family, [Message("user", [part])]).media
    assert len(item.indices) == family.thinker.writer._picture_tokens(part)
    options, processor = {"return_tensors": "pt", "input_data_format": "channels_last"}, family.thinker.processor
    if item.kind == "image":
        whole = processor.image_processor(images=[part.pixels], **options)["pixel_values"]
    else:
        made = processor.video_processor(videos=[part.frames], size=processor.videos_kwargs["size"], **options)
        whole = made["pixel_values_videos"]
    assert item.values.dtype == torch.uint8 and torch.equal(item.features(), whole)


@pytest.mark.parametrize("seconds", [0.01, 0.31, 1.0049, 2, 7.777])
def test_a_clips_tokens_are_never_overestimated(qwen, seconds):
    family = family_of(qwen)
    (item,) = prompt_of(family, [Message("user", [clip(seconds)])]).media
    assert 0 <= len(item.indices) - family.thinker.writer._least_tokens(clip(seconds)) <= 1


async def test_a_recording_beyond_the_context_is_transcribed_in_windows(qwen, monkeypatch):
    monkeypatch.setattr(frontend, "_WINDOW_S", 9)
    monkeypatch.setattr(frontend, "_TOKENS_PER_SECOND", 1)  # A random model does not stop by itself.
    rig, rate = Rig(qwen, stages={"thinker": {"kv_cache_tokens": 320}}), 16_000
    pause = np.zeros(rate // 5, "float32")
    parts = [np.concatenate([pause[1600:], gain * clip(8).samples, pause[1600:]]) for gain in (1, 0.5, 0.8, 0.3)]

    async def transcribe(samples):
        call = asyncio.create_task(rig.transcribe(Audio(samples, rate)))
        await rig.until(call.done)
        return call.result()

    whole = await transcribe(np.concatenate(parts))
    assert whole.split() == [word for part in parts for word in (await transcribe(part)).split()] != []
    await rig.assert_empty()


@pytest.mark.slow
async def test_long_work_with_no_output_is_not_taken_for_a_stall(qwen3, monkeypatch):
    monkeypatch.setattr(stage, "HEARTBEAT_S", 0)
    rig = Rig(qwen3, flow={"stall_timeout_s": 1}, stages={"thinker": {"max_batch_tokens": 4}})
    reply = await rig.one(greedy("why? " * 30, frames=0), each_turn=lambda: time.sleep(0.04))
    assert reply.timings["first_text_s"] > 1.5


async def test_an_error_quotes_only_the_start_of_a_long_value(qwen3):
    with pytest.raises(BadRequest, match="Unknown voice 'xxx") as refusal:
        await Rig(qwen3).one(greedy(voice="x" * 100_000))
    assert len(str(refusal.value)) < 300


async def test_started_tells_the_room_in_the_replicas_rather_than_in_the_model(qwen3):
    rig = Rig(qwen3, stages={"thinker": {"kv_cache_tokens": 160}})
    events = rig.stream(Request([Message("user", "Hello")]))
    started = await anext(events)
    await events.aclose()
    assert started.prompt_tokens + started.room == 159
