"""The talker gets one hidden state for every answer token and none for the stop token, however the answer ends."""

import weakref
from dataclasses import replace

import pytest
import torch

from ray_omni import Message
from ray_omni.common.errors import HandoffError
from ray_omni.pipeline.connector import InlineConnector
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.stages.streams import ANSWER_HIDDEN_STATES, PROMPT_HIDDEN_STATES, SPEECH_TEXT
from tests.support import samples
from tests.support.equality import assert_equal, assert_matches_reference
from tests.support.reference import reference_for
from tests.support.rig import Rig, edited_copy
from tests.support.samples import endless


def greedy(prompt="Name a river.", **options):
    """Neither tiny model repeats a token early in its answer to this, so any of them can be the stop token."""
    return samples.greedy(prompt, **options)


async def spoken(folder, request):
    """The reply, and how many words and hidden states the talker was sent."""
    rig = Rig(folder)
    reply = await rig.one(request)
    counters = rig.stage("thinker").counters
    if not reference_for(folder).is_qwen3:
        assert counters[f"sent_{ANSWER_HIDDEN_STATES}"] == counters[f"sent_{SPEECH_TEXT}"]
    await rig.assert_empty()
    return reply, counters[f"sent_{SPEECH_TEXT}"]


def swapping(name, one, other):
    def edit(tensors):
        if name in tensors:
            tensors[name][[one, other]] = tensors[name][[other, one]]

    return edit


@pytest.fixture(scope="module")
def plain(qwen):
    return reference_for(qwen).answer(greedy(tokens=30))


@pytest.fixture(scope="module")
def stops_fifth(qwen, plain, tmp_path_factory):
    """A checkpoint whose fifth token is its end of turn."""
    assert plain.token_ids.index(plain.token_ids[4]) == 4
    edit = swapping("thinker.lm_head.weight", plain.token_ids[4], reference_for(qwen).eos)
    return edited_copy(qwen, tmp_path_factory.mktemp("stops"), edit)


async def test_a_stop_token_is_not_spoken(stops_fifth):
    reply, words = await spoken(stops_fifth, greedy())
    assert (reply.token_ids[-1], len(reply.token_ids), words) == (reference_for(stops_fifth).eos, 5, 4)
    assert_matches_reference(stops_fifth, greedy(), reply)


async def test_with_ignore_eos_a_final_eos_is_spoken(stops_fifth):
    request = greedy(tokens=5, ignore_eos=True)
    reply, words = await spoken(stops_fifth, request)
    assert (reply.token_ids[-1], words) == (reference_for(stops_fifth).eos, 5)
    assert_matches_reference(stops_fifth, request, reply)


@pytest.mark.parametrize("tokens", [1, 2, 7])
async def test_max_tokens_speaks_the_last_token_too(qwen, tokens):
    reply, words = await spoken(qwen, greedy(tokens=tokens))
    assert (words, reply.finish_reason) == (tokens, "length")
    assert_matches_reference(qwen, greedy(tokens=tokens), reply)


@pytest.mark.parametrize("length", [1, 2, 4])
async def test_stop_token_ids(qwen, plain, length):
    request = greedy(stop_token_ids=[plain.token_ids[length]])
    reply, words = await spoken(qwen, request)
    assert (reply.token_ids, words) == (plain.token_ids[: length + 1], length)
    assert reply.codes == reference_for(qwen).answer(request).codes
    assert reply.text == reference_for(qwen).processor.tokenizer.decode(plain.token_ids[:length])


async def test_an_empty_answer_is_silent(qwen, plain):
    reply, words = await spoken(qwen, greedy(stop_token_ids=plain.token_ids[:1]))
    assert (reply.text, words, reply.audio, reply.finish_reason) == ("", 0, None, "stop")


async def test_a_stop_string_across_tokens_is_never_spoken(qwen, plain):
    decode = reference_for(qwen).processor.tokenizer.decode
    whole = decode(plain.token_ids)
    for at in range(2, 29):
        end = len(decode(plain.token_ids[: at + 1]))
        stop = whole[end - 1 : end + 1]
        if stop.isascii() and whole.index(stop) == end - 1:
            break
    reply, words = await spoken(qwen, greedy(tokens=30, frames=at + 6, stop=["never", stop]))
    assert (reply.text, reply.token_ids, words) == (whole[: end - 1], plain.token_ids[: at + 2], at)
    assert reply.codes == reference_for(qwen).answer(greedy(tokens=at, frames=at + 6)).codes


@pytest.mark.slow
async def test_text_that_only_began_like_a_stop_string_is_spoken(qwen, plain):
    first = reference_for(qwen).processor.tokenizer.decode(plain.token_ids[:1])
    for tokens in (1, 6):
        reply, _ = await spoken(qwen, greedy(tokens=tokens, stop=[first + "\0never"]))
        assert_matches_reference(qwen, greedy(tokens=tokens), reply)


@pytest.mark.parametrize("frames", [0, 3])
@pytest.mark.slow
async def test_a_talker_that_stops_before_the_text_does(qwen, plain, tmp_path, frames):
    is_qwen3 = reference_for(qwen).is_qwen3
    folder = edited_copy(
        qwen, tmp_path, swapping("talker.codec_head.weight", plain.codes[frames][0], 2150 if is_qwen3 else 8294)
    )
    reply, _ = await spoken(folder, greedy(tokens=30))
    assert (reply.token_ids, reply.codes) == (plain.token_ids, plain.codes[:frames])
    if frames:
        assert_matches_reference(folder, greedy(tokens=30), reply)
    else:
        assert reply.audio is None


async def test_the_talkers_own_limit_cuts_the_reply_short(stops_fifth):
    reply, _ = await spoken(stops_fifth, greedy(frames=2))
    assert (len(reply.codes), reply.finish_reason) == (2, "length")
    assert_matches_reference(stops_fifth, greedy(frames=2), reply)
    stopping = replace(greedy(), talker=replace(greedy().talker, stop_token_ids=reply.codes[1][:1]))
    assert (await spoken(stops_fifth, stopping))[0].finish_reason == "stop"


async def test_a_prompt_with_no_user_turn(qwen):
    request = greedy([Message("system", "Greet whoever comes.")])
    reply, words = await spoken(qwen, request)
    assert (words, len(reply.codes)) == (8, 14)
    if reference_for(qwen).is_qwen3:  # transformers cannot speak this one.
        assert reply.token_ids == reference_for(qwen).answer(replace(request, speak=False)).token_ids
    else:
        assert_matches_reference(qwen, request, reply)


@pytest.mark.parametrize(
    ("family", "stream"),
    [("qwen3", PROMPT_HIDDEN_STATES), ("qwen25", PROMPT_HIDDEN_STATES), ("qwen25", ANSWER_HIDDEN_STATES)],
)
@pytest.mark.parametrize("change", [-1, 1])
async def test_hidden_states_that_do_not_add_up_fail_their_request(request, family, stream, change):
    rig, rows = Rig(request.getfixturevalue(family)), []

    def miscount(address, message):
        if not (isinstance(message, Chunk) and message.stream == stream):
            return [message]
        rows.extend(message.items)
        if not message.finish:
            return []
        items = torch.stack((rows + rows)[: len(rows) + change])
        return [replace(message, offset=0, items=items, total=len(items))]

    rig.tamper = miscount
    (error,) = await rig.run(greedy("image"))
    assert isinstance(error, HandoffError) and "hidden states for" in str(error)
    await rig.assert_empty()


@pytest.mark.parametrize("pool", ["thinker", "talker"])
async def test_a_prefilled_prompt_is_freed_once_loaded_and_still_survives_a_preemption(qwen3, pool):
    handed = []

    class Watching(InlineConnector):
        def unpack(self, parcel):
            messages = super().unpack(parcel)
            chunks = [fields for kind, fields in messages if kind == "Chunk" and fields["stream"] == f"{pool}_kv"]
            handed.extend(weakref.ref(chunk["items"][0]["kv"]) for chunk in chunks)
            return messages

    request = endless("turns", 30, 30)
    rig = Rig(qwen3, through=Watching, stages={pool: {"prefill": {}, "prefix_caching": False}})
    call, scheduler = rig.begin(request), rig.runner(pool).scheduler
    await rig.until(lambda: scheduler.computed_tokens > 2)
    assert handed and not any(reference() is not None for reference in handed)
    scheduler.preempt(*scheduler.seqs.values())
    await rig.until(call.done)
    assert scheduler.computed_tokens < 40, "the prompt was computed again"
    assert_equal(qwen3, request, call.result(), await Rig(qwen3).one(request))


@pytest.mark.parametrize("pool", ["thinker", "talker"])
async def test_preemption_at_every_step_resends_and_loses_nothing(qwen, pool):
    rig, request = Rig(qwen, stages={pool: {"prefix_caching": False}}), greedy("turns")
    scheduler = rig.runner(pool).scheduler

    def preempt():
        for seq in scheduler.seqs.values():
            scheduler.preempt(seq)

    reply = await rig.one(request, each_turn=preempt)
    quiet = Rig(qwen)
    assert_equal(qwen, request, reply, await quiet.one(request))
    assert scheduler.preemptions >= 7
    for name in ("thinker", "talker"):
        sent = [{k: n for k, n in r.stage(name).counters.items() if k.startswith("sent_")} for r in (rig, quiet)]
        assert sent[0] == sent[1]
