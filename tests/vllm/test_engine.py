"""Real vLLM against the torch engine: the same tokens and the same hidden states, whatever happens on the way."""

import dataclasses
import itertools

import pytest
import torch

from ray_omni.common.errors import BadRequest, ContextOverflow, HandoffError, NumericalError, OmniError
from ray_omni.engines.base import Generation
from ray_omni.engines.prompt import Prompt
from ray_omni.pipeline.protocol.request import Sampling
from tests.support.rig import prompt_of
from tests.support.vllm_cpu_engines import KINDS, Run, messages

pytestmark = [pytest.mark.slow, pytest.mark.extended]

GREEDY = Sampling(temperature=0)
SAMPLED = Sampling(temperature=0.9, top_k=30, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.8, seed=7)
_keys = itertools.count()


def ask(model, kind="text", seed=0, sampling=GREEDY, fps=1, **options):
    """A request for the hidden state of every position."""
    prompt = prompt_of(model.family, messages(kind, seed, fps))
    prompt.captured_positions, prompt.captures_answer = list(range(len(prompt.token_ids))), True
    return Generation(f"{kind}.{next(_keys)}", prompt, sampling, **options)


def check(model, generations, results):
    """Each request alone on the torch engine gives the same."""
    for generation in generations:
        result = results[generation.key]
        assert result.error is None and result.tokens
        with torch.inference_mode():
            plain = dataclasses.replace(generation, prefilled=None)
            expected = Run(model.torch, [plain], len(result.tokens)).finish()[generation.key]
        assert result.tokens == expected.tokens, generation.key
        torch.testing.assert_close(result.hidden_states, expected.hidden_states, atol=1e-4, rtol=1e-4)


def test_every_kind_of_media_in_one_chunked_batch(model):
    generations = [ask(model, kind, seed=1) for kind in KINDS]
    assert min(len(generation.prompt.token_ids) for generation in generations) > 40, "nothing is chunked"
    check(model, generations, Run(model.vllm, generations).finish())
    assert model.vllm.stats()["kv_blocks_used"] == 0


def test_only_the_wanted_rows_come(model):
    generation = ask(model, "image", seed=2)
    generation.prompt.captured_positions, generation.prompt.captures_answer = [3, 20, 41], False
    results = Run(model.vllm, [generation]).finish()
    assert len(results[generation.key].hidden_states) == 3
    check(model, [generation], results)


def test_a_prefix_hit_still_gives_every_row(model):
    twins = [ask(model, "video with sound", seed=3) for _ in range(3)]
    length = len(twins[0].prompt.token_ids)
    together = Run(model.vllm, twins[:2])
    check(model, twins[:2], together.finish())
    later = Run(model.vllm, twins[2:], count=1)
    check(model, twins[2:], later.finish())
    assert together.counted("computed_tokens") < 2 * length
    assert later.counted("computed_tokens") <= 16
    assert later.counted("cached_tokens") == length - later.counted("computed_tokens")


@pytest.mark.parametrize("change", ["frames", "sound", "rate"])
def test_other_media_under_the_same_tokens_never_hit(model, change):
    kind = "video" if change == "rate" else "video with sound"
    first, second, donor = ask(model, kind, seed=4), ask(model, kind, seed=4), ask(model, kind, seed=5)
    if change == "rate":  # the same digest, but other positions
        second.prompt.positions = ask(model, kind, seed=4, fps=2).prompt.positions
    else:
        index = [item.kind for item in first.prompt.media].index("video" if change == "frames" else "audio")
        second.prompt.media[index] = donor.prompt.media[index]
    assert first.prompt.token_ids == second.prompt.token_ids
    Run(model.vllm, [first], count=1).finish()
    run = Run(model.vllm, [second], count=2)
    check(model, [second], run.finish())
    assert run.counted("cached_tokens") <= first.prompt.media[0].indices[0]


@pytest.mark.parametrize(("kind", "fps"), [("video", 0.7), ("video with sound", 29.97)])
def test_fractional_positions_reach_the_prompt_and_the_answer(models, kind, fps):
    model = models["qwen3"]
    generation = ask(model, kind, seed=6, fps=fps)
    positions = generation.prompt.positions
    assert positions.frac().any() and (kind != "video" or positions[0, -1].frac())
    results = Run(model.vllm, [generation], count=5).finish()
    check(model, [generation], results)
    positions.floor_()
    generation.prompt.media[0].digest = b"not in the prefix cache"
    with pytest.raises(AssertionError):
        check(model, [generation], results)


def fill_the_cache(model, seed, sampling, kind="image"):
    """Four requests whose prompts fit together in 32 blocks, and whose answers do not."""
    generations = [ask(model, kind, seed + n, sampling) for n in range(4)]
    for generation in generations:
        generation.forced = [5] * (120 - len(generation.prompt.token_ids))
    return generations


def test_preemption_changes_neither_draws_nor_rows(model):
    generations = fill_the_cache(model, 10, SAMPLED)
    run = Run(model.vllm, generations, count=40)
    check(model, generations, run.finish())
    assert run.counted("preemptions")


def test_forced_tokens_count_as_output(model):
    whole = ask(model, seed=20, sampling=SAMPLED)
    tokens = Run(model.vllm, [whole], count=16).finish()[whole.key].tokens
    resumed = ask(model, seed=20, sampling=SAMPLED, forced=tokens[:9])
    results = Run(model.vllm, [resumed], count=7).finish()
    assert results[resumed.key].tokens == tokens[9:]
    check(model, [resumed], results)


def test_a_stalled_request_waits_without_being_recomputed(models):
    model = models["qwen25"]
    slow, fast = generations = [ask(model, seed=21), ask(model, seed=22, sampling=SAMPLED)]
    run = Run(model.other, generations)  # it has no prefix cache to hide a recomputation
    while not run.results[slow.key].tokens:
        run.step([slow.key])
    run.finish([fast.key])
    assert run.engine.step([]) == []
    run.step([slow.key])
    assert len(run.results[slow.key].tokens) == 2
    check(model, generations, run.finish())
    assert run.counted("computed_tokens") == sum(len(g.prompt.token_ids) + 7 for g in generations)
    assert run.counted("cached_tokens") == 0


@pytest.mark.parametrize("held", ["blocks", "places"])
def test_stalled_requests_starve_nobody(model, held):
    if held == "blocks":
        stalled, late = fill_the_cache(model, 30, SAMPLED)[:3], ask(model, seed=34)
        late.forced = [6] * (200 - len(late.prompt.token_ids))
    else:
        stalled, late = [ask(model, seed=40 + n) for n in range(4)], ask(model, seed=44)
    run = Run(model.vllm, [*stalled, late], count=4)
    for generation in stalled:
        while not run.results[generation.key].tokens:
            run.step([generation.key])
    assert not run.counted("preemptions")
    run.finish([late.key])
    assert run.counted("preemptions") == 1, "only as many as are in the way"
    check(model, [*stalled, late], run.finish())


def test_masks_hold_through_a_preemption(models):
    model = models["qwen25"]

    def only(token):
        return (1 << token).to_bytes(8, "little")

    stalled, late = fill_the_cache(model, 70, SAMPLED)[:3], ask(model, seed=74)
    late.forced = [6] * (200 - len(late.prompt.token_ids))
    run = Run(model.vllm, [*stalled, late], count=3)
    run.masks = lambda: {g.key: only(10 * n + len(run.results[g.key].tokens)) for n, g in enumerate(stalled)}
    for generation in stalled:
        while not run.results[generation.key].tokens:
            run.step([generation.key])
    run.finish([late.key])
    assert run.counted("preemptions")
    assert [run.finish()[g.key].tokens for g in stalled] == [[0, 1, 2], [10, 11, 12], [20, 21, 22]]


def test_a_request_can_stall_inside_its_media(model):
    stalled, other = generations = [ask(model, "video with sound", seed=50), ask(model, "audio", seed=51)]
    run = Run(model.vllm, generations, count=2)
    run.step([stalled.key])
    run.step([stalled.key])
    assert not run.results[stalled.key].tokens
    run.finish([other.key])
    check(model, generations, run.finish())


def test_a_bad_request_fails_alone(model):
    nan = ask(model, "audio", seed=60)
    misshapen, misplaced, far = (ask(model, "image", seed=61 + n) for n in range(3))
    nan.prompt.media[0].values[0, 0] = torch.nan
    misshapen.prompt.media[0].grid[1] += 2
    misplaced.prompt.media[0].indices[-1] = 10_000
    far.prompt.positions += 10**7
    odd = ask(model, "audio", seed=65)
    odd.prompt.media[0].kind = "smell"
    odd.prompt.media[0].grid = [len(odd.prompt.media[0].values)]
    unfit = {"kv": torch.zeros(1, 2, 3, 4)}
    bad = [
        (nan, NumericalError),
        (misshapen, BadRequest),
        (misplaced, BadRequest),
        (far, ContextOverflow),
        (odd, OmniError),
        (Generation("empty", Prompt([]), GREEDY), BadRequest),
        (Generation("unknown", Prompt([10**6]), GREEDY), BadRequest),
        (Generation("long", Prompt([1] * model.vllm.context), GREEDY), ContextOverflow),
        (ask(model, prefilled=unfit), HandoffError),
    ]
    good = ask(model, "image", seed=64)
    results = Run(model.vllm, [*(generation for generation, _ in bad), good], count=2).finish()
    assert [type(results[generation.key].error) for generation, _ in bad] == [error for _, error in bad]
    check(model, [good], results)


def test_nans_inside_the_model_reach_no_other_request(model):
    broken, beside = ask(model, "audio", seed=70), ask(model, seed=71, sampling=SAMPLED)
    healthy = dataclasses.replace(ask(model, "audio", seed=70), key="healthy")
    clip = broken.prompt.media[0]
    clip.values = clip.values[:40]  # the encoder raises, but the digest is that of a healthy clip
    broken.forced = [7] * 250
    results = Run(model.vllm, [beside, broken], count=20).finish()
    assert isinstance(results[broken.key].error, NumericalError)
    check(model, [beside], results)
    # Between them, these take over the blocks that held the NaNs.
    heirs = [healthy, *fill_the_cache(model, 72, GREEDY)]
    check(model, heirs, Run(model.vllm, heirs, count=2).finish())


def test_the_whole_context_can_be_used(models):
    model = models["qwen25"]
    assert model.vllm.context == 512
    generation = ask(model, seed=80)
    generation.forced = [9] * (510 - len(generation.prompt.token_ids))
    result = Run(model.vllm, [generation], count=3).finish()[generation.key]
    assert len(result.tokens) == 2 and isinstance(result.error, ContextOverflow)
    result.error = None
    check(model, [generation], {generation.key: result})


def hand_over(engine, generations):
    asked = [dataclasses.replace(generation, prefill_only=True, forced=[]) for generation in generations]
    results = Run(engine, asked).finish()
    assert not any(result.tokens or result.hidden_states for result in results.values())
    assert engine.stats()["kv_blocks_used"] == 0
    return [dataclasses.replace(g, prefilled=results[g.key].prefilled) for g in generations]


@pytest.mark.parametrize("seed", [90, 91])
def test_the_decode_side_of_a_split_computes_one_prompt_token(model, seed):
    """In both directions between unlike engines: with one worker and two, or with a prefix cache and none."""
    prefill, decode = (model.vllm, model.other) if seed == 90 else (model.other, model.vllm)
    generations = hand_over(prefill, [ask(model, kind, seed) for kind in KINDS])
    for _ in range(2):  # the second time, part of each prompt may be in the prefix cache
        run = Run(decode, generations, count=3)
        check(model, generations, run.finish())
        assert run.counted("computed_tokens") == 3 * len(generations)


def test_a_prefilled_prompt_with_media_is_loaded_again_after_a_preemption(models):
    model = models["qwen25"]
    generations = hand_over(model.vllm, fill_the_cache(model, 100, SAMPLED))
    stripped = [dataclasses.replace(g, prompt=dataclasses.replace(g.prompt)) for g in generations]
    for generation in stripped:  # so the prompt cannot be computed
        generation.prompt.media = [dataclasses.replace(m, values=torch.empty(0)) for m in generation.prompt.media]
    run = Run(model.other, stripped, count=20)
    check(model, generations, run.finish())
    assert run.counted("preemptions")


def test_a_prefilled_text_is_let_go_of_and_computed_after_a_preemption(models):
    model, counts = models["qwen25"], {}
    for kind in "text", "image":
        generations = hand_over(model.vllm, fill_the_cache(model, 120, SAMPLED, kind))
        run = Run(model.other, generations, count=20)
        check(model, generations, run.finish())
        # Each request's last prompt token, its forced tokens and its answer are computed at least once.
        counts[kind] = run.counted("computed_tokens") - sum(len(g.forced) + 20 for g in generations)
        assert run.counted("preemptions")
    assert counts["text"] >= 120 > counts["image"]


def test_two_workers_give_what_one_does(models):
    model = models["qwen3"]
    generations = [ask(model, "video with sound", 110, SAMPLED), ask(model, "audio", 111)]
    check(model, generations, Run(model.other, generations).finish())


def test_free_decoding_runs_a_step_ahead_and_leaves_hidden_states_on_the_device(model):
    generations = [ask(model, kind, 130, SAMPLED) for kind in ("text", "image")]
    for generation, wanted in zip(generations, ([], [20, 21]), strict=True):
        generation.prompt.captured_positions, generation.prompt.captures_answer = wanted, False
    late, run = ask(model, seed=131, sampling=SAMPLED), Run(model.vllm, generations, count=16)
    while min(len(result.tokens) for result in run.results.values()) < 6:
        run.step(run.open)
    assert run.counted("steps_ahead") >= 3 and run.counted("hidden_states_read") == 2
    # One that needs each token's state joins while a step is under way.
    run.add(late)
    ahead = run.counted("steps_ahead")
    check(model, [*generations, late], run.finish())
    assert run.counted("steps_ahead") == ahead and model.vllm.stats()["kv_blocks_used"] == 0


def test_a_preemption_while_running_ahead_changes_no_draw(models):
    model = models["qwen25"]
    generations = fill_the_cache(model, 140, SAMPLED)
    for generation in generations:
        generation.prompt.captures_answer = False
    run = Run(model.vllm, generations, count=24)
    check(model, generations, run.finish())
    assert run.counted("preemptions") and run.counted("steps_ahead") and model.vllm.stats()["kv_blocks_used"] == 0
