"""With no GPU, a trace shows where the GPU path would make the host wait."""

import pytest
import torch

from tests.support import bare
from tests.support.rig import family_of

tracing = pytest.importorskip("tests.support.gpu_tracing", reason="Triton is for Linux alone")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("work", "syncs"),
    [
        (lambda x: x + torch.tensor([1.0], device=x.device), 1),
        (lambda x: x[[0, 1]].tolist(), 2),
        (lambda x: torch.ones(2).to(x.device) + x.cpu().to(x.device), 3),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True) * x, 0),
    ],
)
@torch.inference_mode()
def test_the_trace_sees_each_way_of_making_the_host_wait(work, syncs):
    x = torch.ones(2, device=tracing.DEVICE)
    with tracing.counting(tracer := tracing.Tracer()):
        work(x)
    assert tracer.tally.syncs.total() == syncs


def test_every_graph_stays_on_the_device(qwen):
    small = {"kv_cache_tokens": 64, "max_requests": 2}
    family = family_of(
        qwen, stages={"thinker": small | {"engine": "torch"}, "talker": small, "vocoder": {"max_requests": 1}}
    )
    with tracing.tracing() as tracer:
        assert [family.build_stage(name, tracing.DEVICE).stats()["fallbacks"] for name in family.pools] == [{}] * 3
    assert tracer.captured >= 2 + 2 + 4


@pytest.mark.parametrize("graphs", [True, False])
@torch.inference_mode()
def test_a_step_with_a_prompt_is_eager_only_without_graphs(qwen3, graphs):
    with tracing.tracing() as tracer:
        talker = bare.speech_stage(qwen3, "talker", tracing.DEVICE, torch.bfloat16, graphs=graphs, positions=32)
        bare.ask_talker(talker, qwen3, 0, frames=4)
        tracer.take()
        with tracing.counting(tracer):
            bare.step(talker)
    assert tracer.tally.runs_a_network_eagerly != graphs
