"""Graphs and the step that is launched ahead: a GPU's way of running, as far as a CPU can show it."""

import pytest
import torch

from ray_omni.engines.torch import runner
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.kernels import load_kernels
from ray_omni.parts.replica import Replica
from tests.support import bare
from tests.support.equality import assert_equal, assert_same
from tests.support.recording import record_operators, run_again
from tests.support.rig import CPU, Rig
from tests.support.samples import endless, seeded, varied


def compiled(step, shapes=((3,),), capture=record_operators, **options):
    graphs = Graphs(load_kernels(CPU, torch.float32), capture)
    return graphs, graphs.compile("test step", step, shapes, lambda size: (torch.randn(size),), **options)


async def test_replayed_steps_with_padded_batches_give_the_eager_result(qwen, monkeypatch):
    requests = varied(3)
    with monkeypatch.context() as patch:
        patch.setattr(Graphs, "compile", lambda self, name, step, *args, **options: step)
        expected = await Rig(qwen).run(*requests)

    def graphs(replica):
        # A vocoder's step has torch operators too, which the CPU's recorder would miss.
        again = replica.pool.stage == "vocoder" and run_again
        return Graphs(replica.kernels, again or replica.kernels.recorder(), max_rows=4)

    monkeypatch.setattr(Replica, "graphs", graphs)
    rig = Rig(qwen)
    before = {pool: rig.stage(pool).stats()["graph_replays"] for pool in rig.pools}
    for reply, eager in zip(await rig.run(*requests), expected, strict=True):
        assert_same(reply, eager)
    for pool, replays in before.items():
        assert rig.stage(pool).stats()["graph_replays"] > replays and not rig.stage(pool).stats()["fallbacks"]


@pytest.mark.slow
async def test_a_cloned_voices_lead_in_sounds_the_same_through_graphs(qwen3_tts, monkeypatch):
    def sound():
        vocoder = bare.speech_stage(qwen3_tts("base"), "vocoder", CPU, torch.float32)
        bare.ask_vocoder(vocoder, 0, codes[23:], lead_in=codes[:23])
        return bare.finish(vocoder), vocoder.stats()["graph_replays"]

    codes = torch.randint(2048, (26, 16)).tolist()
    with torch.inference_mode():
        expected, _ = sound()
        monkeypatch.setattr(Replica, "graphs", lambda replica: Graphs(replica.kernels, run_again, max_rows=1))
        replayed, replays = sound()
    torch.testing.assert_close(replayed, expected, rtol=0, atol=1e-4)
    assert replays == len([16, 4, 2, 1]) + len([1, 2])


async def test_by_default_a_cpu_replays_every_single_step(qwen3):
    rig = Rig(qwen3)
    await rig.one(endless("text", 8, 14))
    # All but the step that reads the prompt. The talker's frames also replay the predictor.
    assert [rig.stage(pool).stats()["graph_replays"] for pool in ("thinker", "talker")] == [7, 13 + 14]
    assert {(stage["replicas"][0]["kernels"]) for stage in (await rig.status())["stages"].values()} == {"numba"}


@pytest.mark.parametrize(
    "fault", [lambda x: x + x.tolist()[0], lambda x: x + x[0].item()], ids=["frozen", "synchronising"]
)
def test_a_graph_that_differs_or_cannot_be_captured_falls_back_alone(fault, caplog):
    graphs, step = compiled(lambda x: (fault(x) if len(x) == 3 else 2 * x,), [(3,), (2,)])
    assert step(torch.ones(3))[0].tolist() == [2, 2, 2] and graphs.replayed == 0
    assert step(torch.ones(2))[0].tolist() == [2, 2] and graphs.replayed == 1
    assert list(graphs.stats()["fallbacks"]) == ["graph of the test step for 3"]
    assert "without the graph of the test step for 3" in caplog.text


def test_a_cpu_does_not_replay_a_step_that_computes_outside_its_kernels():
    graphs, step = compiled(lambda x: (2 * x,), capture=None, kernels_only=True)
    assert step(torch.ones(3))[0].tolist() == [2, 2, 2] and graphs.stats()["fallbacks"]


@pytest.mark.parametrize("cache_tokens", [None, 160], ids=["roomy", "preempting"])
@pytest.mark.slow
async def test_launching_a_step_ahead_changes_nothing(qwen, monkeypatch, cache_tokens):
    requests = [*varied(6)[3:], *(endless(f"Go on, {n}.", 40 + 6 * n, 110 - 10 * n, seeded) for n in range(5))]
    pool = {"kv_cache_tokens": cache_tokens}
    rig = Rig(qwen, stages={"thinker": pool, "talker": pool})
    expected, ahead, wait = await rig.run(*requests), [], runner.Download.wait
    runners = [rig.runner("thinker"), rig.runner("talker")]
    for one in runners:
        one.looks_ahead = True

    def note_what_is_queued(download):
        ahead.extend(one for one in runners if one._ahead)
        return wait(download)

    monkeypatch.setattr(runner.Download, "wait", note_what_is_queued)
    for reply, plain in zip(await rig.run(*requests), expected, strict=True):
        assert_same(reply, plain)
    assert all(ahead.count(one) > 10 for one in runners)
    assert not cache_tokens or all(one.scheduler.preemptions for one in runners)
    await rig.assert_empty()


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
    before = {pool: rig.stage(pool).stats()["graph_replays"] for pool in rig.pools}
    for request, reply, on_cpu in zip(requests, await rig.run(*requests), expected, strict=True):
        assert_equal(qwen, request, reply, on_cpu)
    for pool, replays in before.items():
        assert rig.stage(pool).stats()["graph_replays"] > replays and not rig.stage(pool).stats()["fallbacks"]


def test_the_graphs_of_one_step_share_their_inputs_and_outputs():
    held = []

    def capture(step, inputs):
        held.extend([*inputs, *step(*inputs)])
        return record_operators(step, inputs)

    _, run = compiled(lambda x: (2 * x,), [(2**20,), (2**19,), (2**18,)], capture)
    assert len({tensor.untyped_storage().data_ptr() for tensor in held}) == 2
    given = [torch.randn(2**power) for power in (18, 20, 19)]
    torch.testing.assert_close([run(x)[0] for x in given], [2 * x for x in given])
