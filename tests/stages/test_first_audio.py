"""The short cut on which the talker decodes a request's first frame itself."""

from dataclasses import replace

import pytest
import torch

from ray_omni import Sampling
from ray_omni.pipeline.protocol.messages import Chunk, Failed, Job
from ray_omni.pipeline.worker.stage import Task
from ray_omni.stages.streams import AUDIO, CODES
from tests.support.equality import assert_equal
from tests.support.rig import CPU, Rig, family_of
from tests.support.samples import greedy, varied

ON = {"talker": {"first_audio": True}}
FIRST_FRAME_SAMPLES = 1365


async def test_sound_is_the_same_with_and_without_it(qwen3):
    rig, requests = Rig(qwen3, stages=ON), varied(6)
    for request, reply, expected in zip(
        requests, await rig.run(*requests), await Rig(qwen3).run(*requests), strict=True
    ):
        assert_equal(qwen3, request, reply, expected)
    assert rig.stage("talker").counters["first_audio"]


@pytest.mark.parametrize("frames", [1, 14])
async def test_first_audio_comes_without_the_vocoder_and_does_not_finish_the_request(qwen3, frames):
    rig = Rig(qwen3, stages=ON)
    rig.held = {"vocoder"}
    call = rig.begin(greedy(frames=frames))
    await rig.until(lambda: rig.channel.counters["received_audio"] == FIRST_FRAME_SAMPLES)
    await rig.idle()
    assert not call.done()
    rig.held = set()
    await rig.until(call.done)
    assert_equal(qwen3, greedy(frames=frames), call.result(), await Rig(qwen3).one(greedy(frames=frames)))


async def test_the_vocoder_may_finish_first(qwen3):
    rig, late = Rig(qwen3, stages=ON), []
    rig.stage("talker").send_now = lambda address, messages: late.extend(messages)
    reply = await rig.one(greedy())
    await rig.until(lambda: late)
    rig.deliver("ingress", late)
    assert_equal(qwen3, greedy(), reply, await Rig(qwen3).one(greedy()))
    await rig.assert_empty()


async def test_a_frame_that_is_not_sound_is_not_sent(qwen3):
    first_code = (await Rig(qwen3).one(greedy())).codes[0][:1]
    rig = Rig(qwen3, stages=ON)
    reply = await rig.one(replace(greedy(), talker=Sampling(temperature=0, stop_token_ids=first_code)))
    await rig.idle()
    assert reply.audio is None and not rig.channel.counters["received_audio"]


class Bench:
    """The short cut alone, with what it sends noted down."""

    def __init__(self, folder):
        self.stage = family_of(folder, stages=ON).build_stage("talker", CPU)
        self.sent, self.unreachable = [], set()
        self.stage.send_now = self.send

    def send(self, address, messages):
        if address in self.unreachable and isinstance(messages[0], Chunk):
            raise ConnectionError
        self.sent += [(address, message) for message in messages]

    def take(self, key, ingress, *, present=True, frame=(5,) * 16):
        task = Task(Job(key, key, ingress, None))
        task.depends_on[CODES] = 1
        if present:
            self.stage.tasks[key] = task
        self.stage.first_audio.take(task, list(frame))
        self.stage.abort(key)

    def flush(self):
        self.stage.first_audio.submit().result()
        sent, self.sent = self.sent, []
        return [(address, message.key, type(message)) for address, message in sent], [message for _, message in sent]


def test_one_batch_serves_several_ingresses_after_its_requests_have_left(qwen3):
    bench = Bench(qwen3)
    for key, ingress in [("a", "one"), ("b", "two"), ("c", "one")]:
        bench.take(key, ingress)
    routes, chunks = bench.flush()
    assert routes == [("one", "a", Chunk), ("one", "c", Chunk), ("two", "b", Chunk)]
    for chunk in chunks:
        assert (chunk.stream, chunk.offset, chunk.finish, chunk.depends_on) == (AUDIO, 0, None, {CODES: 1})
        assert chunk.items.shape == (FIRST_FRAME_SAMPLES,) and chunk.items.dtype == torch.float32


def test_a_request_that_is_gone_costs_nothing(qwen3):
    bench = Bench(qwen3)
    bench.take("gone", "one", present=False)
    assert bench.stage.first_audio.submit() is None


def test_a_failure_reaches_only_the_unserved_and_the_next_batch_goes_on(qwen3):
    bench = Bench(qwen3)
    bench.unreachable = {"two"}
    bench.take("a", "one")
    bench.take("b", "two")
    assert bench.flush()[0] == [("one", "a", Chunk), ("two", "b", Failed)]
    bench.take("c", "one", frame=(10**6,) * 16)
    assert bench.flush()[0] == [("one", "c", Failed)]
    bench.take("d", "one")
    assert bench.flush()[0] == [("one", "d", Chunk)]
