"""The contract that every connector keeps."""

import contextlib
import gc

import msgspec
import numpy as np
import pytest
import ray
import torch

from ray_omni import Sampling
from ray_omni.cluster.object_store import ObjectStoreConnector
from ray_omni.engines.prompt import MediaItem, Prompt
from ray_omni.pipeline import channel
from ray_omni.pipeline.connector import InlineConnector
from ray_omni.pipeline.protocol.messages import Chunk, Job
from ray_omni.stages.thinker import ThinkerParams
from tests.support.cluster import stored_objects, wait_until

LARGE = (1000, 1001)


@pytest.fixture(params=[InlineConnector, pytest.param(ObjectStoreConnector, marks=[pytest.mark.slow, pytest.mark.ray])])
def connector(request):
    if request.param is ObjectStoreConnector:
        request.getfixturevalue("cluster")
    return request.param()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize(
    "cut",
    [
        lambda t: t,
        lambda t: t[:2, :3],
        lambda t: t[:0],
        lambda t: t.T,
        lambda t: t[:, ::2],
        lambda t: t[3, 4],
        lambda t: t[:, 0],
        lambda t: t[:1, :1].expand(LARGE),
    ],
    ids=["large", "small", "empty", "transposed", "strided", "scalar", "column", "expanded"],
)
def test_tensors_arrive_whole(connector, dtype, cut):
    sent = cut((torch.randn(LARGE) * 9).relu().to(dtype))
    once = connector.unpack(connector.pack(sent))
    for received in (once, connector.unpack(connector.pack(once))):
        assert received.dtype == dtype and torch.equal(received, sent)


def test_messages_and_params_keep_their_types(connector):
    prompt = Prompt([1, 2], media=[MediaItem("image", torch.ones(LARGE), [1, 2, 2], [1], b"\xff")])
    sampling = Sampling(seed=2**64 - 1, stop=[np.str_("é")], temperature=np.float64(0.5))
    sent = [Job("k", "r", "i", ThinkerParams(prompt, sampling)), Chunk("k", "s", 3, [[1, "a"], {"@": "tensor"}])]
    job, chunk = channel.unpack(connector, channel.pack(connector, sent))
    params = msgspec.convert(job.params, ThinkerParams)
    assert params.sampling == sampling and params.prompt.media[0].digest == b"\xff"
    assert params.prompt.media[0].values.sum() == np.prod(LARGE) and (chunk.offset, chunk.items) == (3, sent[1].items)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.zero_(),
        lambda t: t[3:].T.mul_(2),
        lambda t: t.__setitem__(0, 5),
        lambda t: t.to("cpu").contiguous().reshape(-1).fill_(0),
        lambda t: torch.add(torch.ones(LARGE), 1, out=t),
        lambda t: t.detach().chunk(2)[0].zero_(),
        lambda t: t.data.zero_(),
        lambda t: t.numpy().fill(0),
    ],
)
def test_no_write_reaches_another_reader(connector, write, mode):
    sent = torch.ones(LARGE)
    parcel = connector.pack(sent)
    sent.zero_()
    received = connector.unpack(parcel)
    with mode():
        assert received[1:3].sum() == 2 * LARGE[1] and type(received.clone()) is torch.Tensor
        with contextlib.suppress(RuntimeError):
            write(received)
    assert torch.equal(connector.unpack(parcel), torch.ones(LARGE))


@pytest.mark.slow
def test_the_object_store_holds_only_large_tensors_uncopied_and_for_as_long_as_needed(cluster):
    connector = ObjectStoreConnector()
    parcel = connector.pack([torch.ones(LARGE), torch.ones(10)])
    (reference,) = parcel.references
    name, (large, _) = reference.hex(), connector.unpack(parcel)
    assert len(parcel.body) < 1000 and name in stored_objects()
    assert large.shared.data_ptr() == ray.get(reference).ctypes.data
    del parcel, reference, large
    gc.collect()
    wait_until(lambda: name not in stored_objects(), 20)
