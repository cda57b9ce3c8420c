"""Not computing a prompt twice: the prefill/decode split and the prefix cache."""

from dataclasses import replace

import pytest

from ray_omni import Message
from ray_omni.cluster.object_store import ReadOnly
from ray_omni.pipeline.connector import InlineConnector
from tests.support.equality import assert_equal, assert_same
from tests.support.rig import Rig
from tests.support.samples import PROMPTS, clip, endless, film, greedy, picture


def computed(rig, pool):
    return rig.stage(pool).stats()["computed_tokens"]


@pytest.mark.parametrize("split", [["thinker"], ["talker"], ["thinker", "talker"]], ids="+".join)
@pytest.mark.slow
async def test_the_decode_side_computes_one_prompt_token(qwen, split):
    requests = [endless(prompt, 8, 14) for prompt in ("text", "turns", "video_with_sound")]
    rig = Rig(qwen, stages={stage: {"prefill": {"max_batch_tokens": 100}} for stage in split})
    for request, reply, expected in zip(
        requests, await rig.run(*requests), await Rig(qwen).run(*requests), strict=True
    ):
        assert_equal(qwen, request, reply, expected)
    # Each step but the first takes the output of the one before. A last row takes one step more.
    last_rows = rig.stage("thinker").counters["sent_answer_rows"] > 0
    steps = {"thinker": 8 + last_rows, "talker": 14}
    for stage in split:
        assert computed(rig, stage) == len(requests) * steps[stage]
    assert {name for name in rig.channel.counters if name.startswith("received_")} == {
        "received_answer",
        "received_codes",
        "received_audio",
    }
    await rig.assert_empty()


@pytest.mark.parametrize("prefill", [None, {}], ids=["whole", "split"])
async def test_a_later_turn_pays_only_for_what_is_new(qwen, prefill):
    rig = Rig(qwen, stages={"thinker": {"prefill": prefill}, "talker": {"prefill": prefill}})
    pools = ["thinker", "talker"] if prefill is None else ["thinker_prefill", "talker_prefill"]
    opening = [Message("user", [film(), clip(), "What is this?"])]
    first = await rig.one(greedy(opening, 1, 1))
    before = [computed(rig, pool) for pool in pools]
    request = greedy([*opening, Message("assistant", "A film."), Message("user", "Sure?")], 4, 6)
    reply = await rig.one(request)
    assert first.prompt_tokens > 300
    for pool, already in zip(pools, before, strict=True):
        assert computed(rig, pool) - already < reply.prompt_tokens - first.prompt_tokens + 16 + 16
    assert_equal(qwen, request, reply, await Rig(qwen).one(request))


@pytest.mark.parametrize(
    ("one", "other"),
    [(picture(1), picture(2)), (clip(seed=1), clip(seed=2)), (film(1), film(2)), (film(), replace(film(), fps=1.0))],
    ids=["image", "audio", "video", "frame rate"],
)
@pytest.mark.slow
async def test_different_media_under_the_same_placeholders_never_hit(qwen, one, other):
    rig = Rig(qwen)
    requests = [greedy([Message("user", [part, *PROMPTS["text"][0].parts])]) for part in (one, other)]
    replies = [await rig.one(request) for request in requests]
    assert replies[0].prompt_tokens == replies[1].prompt_tokens
    assert rig.stage("thinker").stats()["cached_tokens"] == 0
    assert_equal(qwen, requests[1], replies[1], await Rig(qwen).one(requests[1]))


async def test_any_tensor_may_arrive_in_the_object_store(qwen, monkeypatch):
    """As even a prompt's positions do, once it is long."""
    request, split = greedy("video_with_sound", 4, 6), {"prefill": {}}
    expected = await Rig(qwen).one(request)
    monkeypatch.setattr(InlineConnector, "inline_bytes", 1)
    monkeypatch.setattr(InlineConnector, "store", lambda self, data: data.clone())
    monkeypatch.setattr(
        InlineConnector, "fetch", lambda self, data, dtype, shape: ReadOnly(data.view(dtype).view(shape))
    )
    assert_same(await Rig(qwen, stages={"thinker": split, "talker": split}).one(request), expected)
