"""A stand-in for CUDA graphs, for steps made of torch operators."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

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


def run_again(step, inputs):
    """A capture that records nothing, for a step that mixes torch's operators with the CPU's kernels."""
    return lambda: step(*inputs)


def record_operators(step, inputs):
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
