"""Guessing tokens with a draft model saves steps, and changes nothing else."""

from dataclasses import replace

import pytest
import torch

from ray_omni import Message, Request, Sampling
from ray_omni.common.errors import ConfigError
from tests.support.chat_models import GROUPED, write_chat_model
from tests.support.checkpoints import MEDIA_TOKENS, build_tokenizer
from tests.support.hearing import CPU_DEFAULT
from tests.support.rig import Rig, edited_copy, family_of

GREEDY = Sampling(temperature=0, max_tokens=60, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=0.9, top_p=0.9, seed=3)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A thinker, and a draft model that is often wrong."""
    folder = tmp_path_factory.mktemp("thinker")
    build_tokenizer(MEDIA_TOKENS)[0].save_pretrained(folder)
    write_chat_model(folder, "llama", GROUPED | {"vocab_size": 320, "max_position_embeddings": 256})

    def disturb(tensors):
        noise = torch.Generator().manual_seed(0)
        tensors["lm_head.weight"] += 0.1 * torch.randn(tensors["lm_head.weight"].shape, generator=noise)

    return folder, edited_copy(folder, tmp_path_factory.mktemp("draft"), disturb)


def rigs(models, **keys):
    thinker, draft = models
    return [Rig(thinker, stages={"thinker": keys | own}) for own in ({}, {"draft_model": str(draft)})]


def ask(text, sampling, **fields):
    return Request([Message("user", text)], thinker=sampling, **fields)


def result(reply):
    return reply.token_ids, reply.logprobs, reply.finish_reason


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
async def test_the_same_tokens_come_in_fewer_steps(models, sampling):
    plain, drafting = rigs(models)
    for text in "Tell me a story.", "Tell me a story. Then tell me another.":
        request = ask(text, sampling, logprobs=2)
        assert result(await drafting.one(request)) == result(await plain.one(request))
    stats = drafting.stage("thinker").stats()
    # With every guess right, three tokens in four would need no step.
    assert 20 < stats["guessed_tokens"] < 80 and stats["steps"] < 120 - 20
    await drafting.assert_empty()


@pytest.mark.parametrize("cache_tokens", [96, 1024], ids=["preempting", "roomy"])
async def test_batches_penalties_stops_and_a_full_context_are_unchanged(models, cache_tokens):
    plain, drafting = rigs(models, kv_cache_tokens=cache_tokens)
    stop = (await plain.one(ask("a", GREEDY))).token_ids[21]
    requests = [
        ask("a", replace(GREEDY, stop_token_ids=[stop])),
        ask("b", replace(SAMPLED, repetition_penalty=1.3, max_tokens=9)),
        ask("c", replace(SAMPLED, max_tokens=None)),
    ]
    expected = list(map(result, await plain.run(*requests)))
    assert list(map(result, await drafting.run(*requests))) == expected
    assert [result(await drafting.one(request)) for request in requests] == expected
    await drafting.assert_empty()


@pytest.mark.slow
def test_a_draft_model_that_cannot_work_is_refused(models):
    thinker, draft = models
    with pytest.raises(ConfigError, match=r"draft_model: .* has another vocabulary"):
        family_of(thinker, stages={"thinker": {"draft_model": CPU_DEFAULT}}).check_files()
    with pytest.raises(ConfigError, match="draft_model: only for a thinker on the CPU"):
        family_of(thinker, stages={"thinker": {"draft_model": str(draft), "gpus": 1, "engine": "torch"}}).check()
