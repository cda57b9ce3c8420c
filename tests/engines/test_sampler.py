import random

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ray_omni import Sampling
from ray_omni.engines.torch.sampler import History, Sampler, plan_draws
from ray_omni.kernels import load_kernels
from ray_omni.kernels.sampling import penalise
from tests.support.rig import CPU

LOGITS = torch.tensor([2.0, 1.5, 1.0, 0.2, -1.0, 0.9])


def draw(samplings, positions, logits=LOGITS):
    sampler = Sampler(load_kernels(CPU, torch.float32), len(logits), 1)
    return sampler(logits.repeat(len(samplings), 1), samplings, [History(list, 0)] * len(samplings), positions)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 3, 1), (2, -1, 0.7), (1, 4, 0.8), (1, 0, 0)]
)
@pytest.mark.parametrize("varies", ["seed", "position"])
def test_draws_follow_the_distribution(temperature, top_k, top_p, varies):
    count, options = 6000, {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    samplings = (
        [Sampling(seed=n, **options) for n in range(count)]
        if varies == "seed"
        else [Sampling(seed=1, **options)] * count
    )
    drawn = draw(samplings, [0] * count if varies == "seed" else range(count))
    scores = TopKLogitsWarper(top_k if top_k > 0 else 6)(None, LOGITS[None] / temperature)
    expected = TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0]
    share = drawn.bincount(minlength=6) / count
    assert ((share - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_a_draw_does_not_depend_on_its_batch():
    logits = torch.randn(500, generator=torch.Generator().manual_seed(0))
    kinds = [{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "top_k": 5}, {"temperature": 2, "top_p": 0.5}]
    samplings = [Sampling(seed=seed, **kind) for seed in range(10) for kind in kinds]
    assert draw(samplings, [3] * 40, logits).tolist() == [int(draw([s], [3], logits)) for s in samplings]


def test_penalties():
    logits = torch.tensor([[2.0, -2.0, 2.0, 2.0]]).repeat(3, 1)
    samplings = [Sampling(repetition_penalty=2), Sampling(presence_penalty=0.5, frequency_penalty=0.25), Sampling()]
    history = torch.from_numpy(History(lambda: [0, 1, 2, 2], 1).as_row(3, 4))[None]
    scores = penalise(logits, plan_draws(samplings, [3] * 3, 4, CPU, [0] * 3), history)
    assert scores.tolist() == [[1, -4, 1, 2], [2, -2.75, 1, 2], [2, -2, 2, 2]]


def test_histories_on_the_device_survive_eviction_growth_and_steps_that_are_tried_again():
    kernels, choose = load_kernels(CPU, torch.float32), random.Random(0)
    sampler, logits = Sampler(kernels, 12, requests=2), torch.randn(12, generator=torch.Generator().manual_seed(0))
    texts = [[n] for n in range(5)]
    histories = [History(lambda text=text: text, 1, banned=[int(logits.argmax())]) for text in texts]
    sampling = Sampling(temperature=0.3, repetition_penalty=1.3, frequency_penalty=1.0, seed=1)
    for step in range(200):
        batch = choose.sample(range(5), choose.randint(1, 2 if step < 100 else 3))
        given = (logits.repeat(len(batch), 1), [sampling] * len(batch), [histories[n] for n in batch])
        positions = [len(texts[n]) - 1 for n in batch]
        tokens = sampler(*given, positions).tolist()
        assert tokens == Sampler(kernels, 12, 3)(*given, positions).tolist() and int(logits.argmax()) not in tokens
        for n, token in zip(batch, tokens, strict=True):
            texts[n] += [token] * (choose.random() < 0.8)


def test_a_history_is_sent_to_the_device_once():
    text, reads = [1, 2], []
    history = History(lambda: reads.append(1) or text, 2)
    sampler = Sampler(load_kernels(CPU, torch.float32), 6, 1)
    for position in range(6):
        text += sampler(LOGITS[None], [Sampling(temperature=0, presence_penalty=2)], [history], [position]).tolist()
    assert text[2:] == [0, 1, 2, 5, 3, 0] and len(reads) == 1
