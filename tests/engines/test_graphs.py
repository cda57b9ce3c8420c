"""The GPU path, as far as a CPU can show: steps that replay from a recording, and that stay on their device."""

import logging

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_omni.engines.torch import sampler
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Site
from tests.support.equality import assert_equal
from tests.support.rig import Rig, family_of
from tests.support.samples import varied

#: Each reads from the device, or copies from the host, which a CUDA graph cannot hold.
SYNCHRONISING = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh", "masked_select", "unique"}


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it keeps the operations and nothing of the Python around them."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in SYNCHRONISING, op
        result = op(*args, **(kwargs or {}))
        self.operations.append((op, (args, kwargs or {}), result))
        return result


def record(step, inputs):
    with Recording() as recording:
        outputs = step(*inputs)

    def replay():
        made = {}

        def current(value):
            return tree_map_only(torch.Tensor, lambda tensor: made.get(id(tensor), tensor), value)

        for op, arguments, recorded in recording.operations:
            args, kwargs = current(arguments)
            made.update(zip(map(id, tree_leaves(recorded)), tree_leaves(op(*args, **kwargs)), strict=True))
        return current(outputs)

    return replay


@pytest.mark.slow
async def test_replayed_steps_with_padded_batches_give_the_eager_result(qwen, monkeypatch, caplog):
    requests, made = varied(3), {}
    expected = await Rig(qwen).run(*requests)
    monkeypatch.setattr(Site, "graphs", lambda site: made.setdefault(site.name, Graphs(record, max_rows=4)))
    # As on a GPU. The CPU's goes through NumPy, which no recording sees.
    monkeypatch.setattr(sampler, "_best", lambda scores: scores.argmax(-1))
    with caplog.at_level(logging.WARNING, "ray_omni"):
        rig = Rig(qwen)
    for request, reply, eager in zip(requests, await rig.run(*requests), expected, strict=True):
        assert_equal(qwen, request, reply, eager)
    assert "CUDA graphs" not in caplog.text and all(made[stage].replayed for stage in rig.pools)


@pytest.mark.parametrize(
    "step", [lambda x: (x + x.tolist()[0],), lambda x: (x + x[0].item(),)], ids=["frozen", "synchronising"]
)
def test_a_graph_that_differs_or_cannot_be_captured_is_not_used(step, caplog):
    compiled = Graphs(record).compile("test step", step, [(3,)], lambda size: (torch.randn(size),))
    assert "test step runs without CUDA graphs" in caplog.text
    assert compiled(torch.ones(3))[0].tolist() == [2, 2, 2]


def test_fixed_shape_steps_stay_on_a_gpu(qwen, monkeypatch):
    """Fake CUDA tensors refuse to mix with the host's, and have no values to synchronise on."""
    checked = []

    def run_once(self, name, step, shapes, example):
        first, *_, last = shapes
        for shape in (first, last):
            assert all(output.device.type == "cuda" for output in step(*example(*shape)))
            checked.append(name)
        return step

    small = {"kv_cache_tokens": 64}
    family = family_of(qwen, stages={"thinker": small | {"engine": "torch"}, "talker": small})
    monkeypatch.setattr(Checkpoint, "read", lambda self, name, into: None)
    monkeypatch.setattr(Checkpoint, "_shards", {})
    monkeypatch.setattr(Graphs, "compile", run_once)
    monkeypatch.setattr(Site, "graphs", lambda site: Graphs(record, max_rows=2))
    # Left to itself, it computes one-element tensors for real.
    monkeypatch.setattr(FakeTensorMode, "may_turn_const", lambda self, tensor: False)
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        # Tensors that the family has read already.
        vars(family).update(tree_map_only(torch.Tensor, fake.from_tensor, vars(family)))
        for stage in family.stages:
            family.build_stage(stage, torch.device("cuda"))
    assert set(checked) in ({"decode step", "code predictor", "vocoder"}, {"decode step", "DiT"})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
async def test_real_cuda_graphs_give_the_cpus_result(qwen, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    requests = varied(6)
    expected = await Rig(qwen).run(*requests)
    rig = Rig(
        qwen,
        device=torch.device("cuda"),
        dtype="float32",
        stages={"thinker": {"engine": "torch", "kv_cache_tokens": 4096}, "talker": {"kv_cache_tokens": 4096}},
    )
    for request, reply, on_cpu in zip(requests, await rig.run(*requests), expected, strict=True):
        assert_equal(qwen, request, reply, on_cpu)
