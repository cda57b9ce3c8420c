"""Rotations that depend on a sequence's length. Each request must get the tokens that transformers gives it alone."""

import json

import pytest
import torch

from ray_omni import Sampling
from ray_omni.engines.base import Generation
from ray_omni.engines.prompt import Prompt
from tests.support.chat_models import GROUPED, SHORT_ROPE_TOKENS, engine_for, long_rope, write, write_chat_model
from tests.support.vllm_cpu_engines import Run

GREEDY = Sampling(temperature=0)
COUNT = 12
#: Each is the start of the next. The answer to the second crosses the threshold, and the next two lie on each side.
LENGTHS = (20, SHORT_ROPE_TOKENS - 4, SHORT_ROPE_TOKENS, SHORT_ROPE_TOKENS + 1, 70)
PROMPTS = [list(range(3, 3 + length)) for length in LENGTHS]


def alone(model, prompt, use_cache=True):
    options = {"max_new_tokens": COUNT, "do_sample": False, "eos_token_id": None, "use_cache": use_cache}
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.fixture(scope="module", params=["phi3", "phimoe", "llama"])
def case(request, tmp_path_factory):
    """A model's folder, and transformers' answer to each prompt."""
    folder = tmp_path_factory.mktemp(request.param)
    model = write_chat_model(folder, request.param, long_rope(request.param))
    # For the others, transformers' own cache would keep short keys in a long sequence.
    return folder, [alone(model, prompt, use_cache=request.param == "phi3") for prompt in PROMPTS]


def test_in_one_chunked_batch_and_again_from_the_prefix_cache(case):
    folder, expected = case
    engine = engine_for(folder, kv_cache_tokens=1024)
    assert write(engine, PROMPTS, COUNT) == expected
    before = engine.stats()["cached_tokens"]
    assert write(engine, PROMPTS[::-1], COUNT) == expected[::-1]
    assert engine.stats()["cached_tokens"] > before


def test_through_preemptions(case):
    folder, expected = case
    engine = engine_for(folder, kv_cache_tokens=96)
    assert write(engine, PROMPTS, COUNT) == expected
    assert engine.stats()["preemptions"]


@torch.inference_mode()
def test_with_steps_launched_ahead(case):
    folder, expected = case
    engine = engine_for(folder)
    engine.runner.looks_ahead = True
    assert write(engine, PROMPTS[1:2], COUNT) == expected[1:2]


@pytest.mark.parametrize("forced", [0, 6], ids=["new", "after a failover"])
@torch.inference_mode()
def test_after_a_prefill_pool(case, forced):
    folder, expected = case
    prefill = engine_for(folder)
    decode = engine_for(folder)
    for prompt, answer in zip(PROMPTS, expected, strict=True):
        prefilled = Run(prefill, [Generation("a", Prompt(prompt), GREEDY, prefill_only=True)]).finish()["a"].prefilled
        resumed = Generation("a", Prompt(prompt), GREEDY, answer[:forced], prefilled=prefilled)
        assert Run(decode, [resumed], COUNT - forced).finish()["a"].tokens == answer[forced:]


def test_with_the_older_keys_that_phi_is_published_with(tmp_path):
    model = write_chat_model(tmp_path, "phi3", long_rope("phi3"))
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    scaling = {"type": "longrope", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    config |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling, "sliding_window": 262_144}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert write(engine_for(tmp_path), PROMPTS, COUNT) == [alone(model, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_dynamic_rope_is_exact_up_to_the_end_of_the_context(tmp_path, model_type):
    context = LENGTHS[-1] + COUNT
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    model = write_chat_model(
        tmp_path, model_type, GROUPED | {"rope_parameters": rope, "max_position_embeddings": context}
    )
    prompts = [PROMPTS[0], PROMPTS[-1]]
    assert write(engine_for(tmp_path, context=context), prompts, COUNT) == [alone(model, p) for p in prompts]
