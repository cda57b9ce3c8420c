import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from ray_omni.engines.vllm.pipe import Pipe


class ReadOnly(torch.Tensor):
    def numpy(self, **_):
        raise RuntimeError("read-only")


@pytest.mark.parametrize(
    "tensor",
    [
        torch.randn(1000, 1000).bfloat16(),  # more than the socket holds
        torch.arange(24).view(4, 6)[1:3],
        torch.arange(24).view(4, 6).T,
        torch.arange(24).view(4, 6)[:1, 2],
        torch.empty(0, 3),
        torch.tensor(True),
        torch.randn(3, 2).as_subclass(ReadOnly),
    ],
)
def test_a_tensor_arrives_whole_and_plain(tensor):
    near, far = map(Pipe, socket.socketpair())
    with closing(near), closing(far), ThreadPoolExecutor(1) as pool:
        pool.submit(near.send, {"x": tensor}).add_done_callback(lambda _: near.close())
        received = far.receive()["x"]
        assert type(received) is torch.Tensor and received.dtype == tensor.dtype
        assert torch.equal(received, tensor)
        with pytest.raises(ConnectionError):
            far.receive()
