import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ray_omni import Sampling
from ray_omni.engines.torch.sampler import History, penalise, sample

LOGITS = torch.tensor([2.0, 1.5, 1.0, 0.2, -1.0, 0.9])


def draw(samplings, positions, logits=LOGITS):
    return sample(logits.repeat(len(samplings), 1), samplings, [History([])] * len(samplings), positions)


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
    penalise(logits, samplings, [History([0], [1, 2, 2])] * 3)
    assert logits.tolist() == [[1, -4, 1, 2], [2, -2.75, 1, 2], [2, -2, 2, 2]]
