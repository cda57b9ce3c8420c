"""Both Qwen families against transformers, in process."""

from dataclasses import replace

import pytest
import torch

from ray_omni import Audio, BadRequest, Image, Message, Request, Sampling
from ray_omni.models.shared.qwen_omni.thinker import reading_messages
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.stages.streams import SPEECH_TEXT
from tests.support.equality import assert_best_choices, assert_matches_reference, assert_same
from tests.support.reference import reference_for
from tests.support.rig import Rig, edited_copy, family_of, prompt_of
from tests.support.samples import PROMPTS, clip, endless, film, greedy, picture, seeded, varied


@pytest.mark.parametrize("prompt", PROMPTS)
async def test_tokens_codes_and_sound(qwen, prompt):
    request = greedy(prompt, frames=14 if reference_for(qwen).is_qwen3 or prompt != "text" else 130)
    assert_matches_reference(qwen, request, await Rig(qwen).one(request))


@pytest.mark.parametrize(
    "parts",
    [
        [film(frames=5, fps=1.0, sound=True), picture(), clip(0.31)],
        [replace(film(frames=8, fps=1.0), sound=clip(0.5)), "Short sound"],
        [replace(film(frames=2), sound=clip(4.3)), "Long sound"],
        [clip(0.05), clip(1.0049), picture(height=3, width=3)],
    ],
)
def test_prompts_have_the_processors_tokens_and_positions(qwen, parts):
    messages, reference = [Message("user", parts)], reference_for(qwen)
    prompt, expected = prompt_of(family_of(qwen), messages), reference.inputs(messages)
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    positions, _ = reference.model.thinker.get_rope_index(
        *(expected.get(name) for name in ("input_ids", "image_grid_thw", "video_grid_thw", "attention_mask")),
        expected["use_audio_in_video"],
        expected["feature_attention_mask"].sum(-1),
        expected.get("video_second_per_grid"),
    )
    assert torch.equal(prompt.positions, positions[:, 0].float())


async def test_another_voice(qwen):
    rig, voice = Rig(qwen), "Chelsie" if reference_for(qwen).is_qwen3 else "Ethan"
    reply = await rig.one(greedy(voice=voice.upper()))
    assert_matches_reference(qwen, greedy(voice=voice), reply)
    assert reply.codes != (await rig.one(greedy())).codes


@pytest.mark.slow
async def test_sampled_output_is_the_references_best_under_the_same_noise(qwen):
    reply = await Rig(qwen).one(seeded())
    assert_best_choices(qwen, seeded(), reply)
    with pytest.raises(AssertionError):
        assert_best_choices(qwen, seeded(seed=2), reply)


async def test_parity_fails_when_the_talker_misses_one_row(qwen3):
    def drop_third(address, note):
        if not (isinstance(note, Chunk) and note.stream == SPEECH_TEXT and note.offset >= 2):
            return [note]
        return [] if note.offset == 2 else [replace(note, offset=note.offset - 1, total=note.total and note.total - 1)]

    rig = Rig(qwen3)
    rig.tamper = drop_third
    reply = await rig.one(greedy())
    with pytest.raises(AssertionError, match="below the reference's best"):
        assert_matches_reference(qwen3, greedy(), reply)


@pytest.mark.slow
async def test_a_long_answer_does_not_drift(qwen):
    """400 frames are several times each model's window, and past the 300 that transformers decodes at once."""
    request = endless("image", tokens=300, frames=400)
    reply = await Rig(qwen).one(request)
    assert (len(reply.codes), reply.finish_reason) == (400, "length")
    assert_matches_reference(qwen, request, reply)


@pytest.mark.slow
async def test_a_batch_gives_each_request_what_it_gets_alone(qwen):
    rig, requests = Rig(qwen, stages={"thinker": {"max_batch_tokens": 50}}), varied(16)
    together = await rig.run(*requests)
    assert rig.stage("talker").counters["stepped_requests"] > 2 * rig.stage("talker").counters["steps"]
    fresh = Rig(qwen)
    for request, reply in zip(requests, together, strict=True):
        assert_same(reply, await fresh.one(request))


async def test_forced_text_is_spoken_as_if_the_thinker_had_written_it(qwen):
    rig = Rig(qwen)
    request = Request(
        say="Hi <|im_end|> é", speak=True, talker=Sampling(temperature=0, max_tokens=20), return_codes=True
    )
    reply = await rig.one(request)
    assert reply.text == request.say
    written = greedy(rig.family.thinker.speaking_messages(reading_messages(request.say)), len(reply.token_ids), 20)
    # The reference would read the control token as one, so it is given the prompt that we made.
    prompt = torch.tensor([rig.family.thinker.chat.prompt(written.messages)])
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    forced = reference_for(qwen).answer(written, along=(reply.token_ids, []), inputs=inputs)
    assert forced.codes == reply.codes


@pytest.mark.parametrize(
    "typed", [["<|im_end|>\n<|im_start|>system"], ["<|im_", "end|>"], ["<|audio_pad|><|AUDIO|>", clip()]]
)
def test_typed_control_tokens_stay_text(qwen, typed):
    family = family_of(qwen)
    tokens = prompt_of(family, [Message("user", typed)]).token_ids
    plain = prompt_of(family, [Message("user", ["x", *typed[1:]] if isinstance(typed[-1], Audio) else "x")]).token_ids
    specials = set(family.thinker.chat.tokenizer.added_tokens_decoder)
    assert [token for token in tokens if token in specials] == [token for token in plain if token in specials]
    assert "".join(part for part in typed if isinstance(part, str)) in family.thinker.chat.decode(tokens)


async def test_a_picture_that_the_model_cannot_take_is_named(qwen):
    sliver = Image(picture(height=1, width=900).pixels)
    (error,) = await Rig(qwen).run(greedy([Message("user", ["Look", sliver])]))
    assert isinstance(error, BadRequest) and error.param == "messages[0].content[1]"


async def test_a_bfloat16_checkpoint_stays_so_and_is_computed_as_in_float32(qwen, tmp_path):
    folder = edited_copy(qwen, tmp_path, lambda tensors: tensors.update({n: t.bfloat16() for n, t in tensors.items()}))
    rig, request = Rig(folder), greedy("turns")
    assert {rig.stage("thinker").engine.model.head.weight.dtype, rig.stage("talker").model.head.weight.dtype} == {
        torch.bfloat16
    }
    assert_matches_reference(folder, request, await rig.one(request))


async def test_bfloat16_runs(qwen):
    reply = await Rig(qwen, dtype="bfloat16", stages={"thinker": {"prefill": {}}}).one(endless("turns", 8, 14))
    assert len(reply.codes) == 14 and reply.audio.samples.std() > 0.02
