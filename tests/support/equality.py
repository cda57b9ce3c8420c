"""What "equal" means: the same in float32, except after a near-tie.

The last bits of a matrix product differ between libraries, and on a GPU between batch sizes. So a near-tie can flip,
and the rest of that request then differs. Two outputs that differ pass only if the reference, forced along each, scores
every choice within `NEAR_TIE` of its best, sampling noise included.
"""

from dataclasses import replace

import numpy as np
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ray_omni.engines.torch.sampler import draw_id, is_greedy
from ray_omni.kernels.sampling import gumbel
from ray_omni.models.shared.qwen3_codec.code_predictor import predictor_sampling
from ray_omni.parts.verification import decibels
from tests.support.reference import reference_for

NEAR_TIE = 1e-4
WAVEFORM_TOLERANCE = 1e-4
#: One entry for each output that passed only as a near-tie. The test summary prints the count.
near_ties = []


def assert_best_choices(folder, request, reply):
    """Every token and code of the reply is the reference's best, or within a near-tie of it."""

    def shortfall(choice):
        sampling = request.thinker if choice.part == "thinker" else request.talker
        if is_greedy(sampling):
            return choice.shortfall
        draws, stream = torch.tensor([draw_id(sampling.seed, choice.position)]), 0
        if choice.part == "predictor":
            sampling, stream = predictor_sampling(False, sampling.seed), choice.group
        scores = TemperatureLogitsWarper(float(sampling.temperature))(None, choice.scores[None])
        scores = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k)(None, scores))
        return replace(choice, scores=(scores + gumbel(draws, torch.arange(scores.shape[-1]), stream))[0]).shortfall

    forced = reference_for(folder).answer(request, along=(reply.token_ids, reply.codes))
    assert (forced.token_ids, forced.codes) == (reply.token_ids, reply.codes), "the reference ends elsewhere"
    worst = max(map(shortfall, forced.choices))
    assert worst <= NEAR_TIE, f"a choice is {worst:.2g} below the reference's best"


def assert_equal(folder, request, reply, other):
    """Two of our replies to one request."""
    if (reply.token_ids, reply.codes) != (other.token_ids, other.codes):
        assert_best_choices(folder, request, reply)
        assert_best_choices(folder, request, other)
        near_ties.append(request)
        return
    assert_same(reply, other)


def assert_same(reply, other):
    """With no allowance for near-ties, as the CPU's kernels promise."""
    assert (reply.token_ids, reply.codes) == (other.token_ids, other.codes)
    assert (reply.text, reply.finish_reason) == (other.text, other.finish_reason)
    assert (reply.audio is None) == (other.audio is None)
    if reply.audio:
        np.testing.assert_allclose(reply.audio.samples, other.audio.samples, rtol=0, atol=WAVEFORM_TOLERANCE)


def assert_matches_reference(folder, request, reply, *, listen=True):
    """A greedy reply against transformers: tokens, codes and, with `listen`, the waveform."""
    reference = reference_for(folder)
    expected = reference.answer(request)
    if (reply.token_ids, reply.codes) != (expected.token_ids, expected.codes):
        assert_best_choices(folder, request, reply)
        near_ties.append(request)
    assert reply.text == reference.processor.tokenizer.decode(reply.token_ids, skip_special_tokens=True)
    if not (listen and reply.codes):
        return
    whole = reference.waveform(request, reply.codes)
    assert whole.std() > 0.02, "a silent waveform would match anything"
    assert len(reply.audio.samples) == len(whole)
    if reference.is_qwen3:
        np.testing.assert_allclose(reply.audio.samples, whole, rtol=0, atol=WAVEFORM_TOLERANCE)
    else:
        assert decibels(whole, reply.audio.samples) >= 40
