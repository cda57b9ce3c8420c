"""Runs the code that a GPU would run on tensors with no values, and notes what the GPU would be asked to do."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from ray_omni.engines.torch.graphs import Graphs
from ray_omni.kernels.cuda import CudaKernels
from ray_omni.kernels.operands import BLOCK_SIZE
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.parts import replica

#: Stands for the GPU.
DEVICE = torch.device("meta")
#: The most shared memory that one block may have, in KB, by compute capability.
SHARED_MEMORY_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
#: How far back attention is taken to read, where neither a window nor the block table says less.
POSITIONS = 500

_ALLOCATING = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view"}
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}
_NETWORK = {"_paged_attention", "_attend_and_project", "_snake", "sigmoid", "_log_softmax"}
_GATHERING = {"embedding", "index_select", "index"}


@dataclass
class Tally:
    launches: Counter[str] = field(default_factory=Counter)
    #: Each copy to the host counts, though two that are started together share one wait.
    syncs: Counter[str] = field(default_factory=Counter)
    bytes_moved: float = 0
    #: Those of the launches that no graph holds.
    eager_launches: Counter[str] = field(default_factory=Counter)

    @property
    def runs_a_network_eagerly(self) -> bool:
        """Attention, a vocoder's or an LSTM's activation, or a listener's pick. Embedding and sampling are not that."""
        return bool(_NETWORK & self.eager_launches.keys())


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tally = Tally()
        self.captured = 0
        self.is_replaying = False
        #: One launch of each variant of each Triton kernel.
        self.variants: dict[Any, tuple[Any, tuple, dict]] = {}

    def take(self) -> Tally:
        tally = self.tally
        self.tally = Tally()
        return tally

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        given = _tensors(args, kwargs)
        on_device = any(tensor.is_meta for tensor in given)
        if (
            not on_device
            and kwargs.get("device") != DEVICE
            and DEVICE not in [a for a in args if type(a) is torch.device]
        ):
            return op(*args, **kwargs)
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if name in _WAITING:
            raise RuntimeError(f"{name} reads the device in the middle of a step.")
        if name == "_to_copy" and on_device and kwargs.get("device", DEVICE) != DEVICE:
            self.tally.syncs["copy to the host"] += 1
            result = torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        else:
            if any(tensor.is_cpu and tensor.ndim for tensor in given) and not kwargs.get("non_blocking"):
                if name not in ("_to_copy", "copy_", "index", "index_put_"):
                    raise RuntimeError(f"{name} mixes the host's tensors with the device's.")
                self.tally.syncs["blocking copy to the device"] += 1
            result = op(*args, **kwargs)
        if not (op.is_view or name in _ALLOCATING):
            # cuDNN leaves a convolution's bias to a launch of its own.
            label = "upload" if any(tensor.is_cpu and tensor.ndim for tensor in given) else name
            self._count(label, 1 + (name == "convolution" and args[2] is not None))
            read = _tensors(result) if name in _GATHERING else given[1:] if name in ("index_put_", "copy_") else given
            written = given[-1:] if name == "index_put_" else _tensors(result)
            self.tally.bytes_moved += sum(tensor.nbytes for tensor in read + written)
        return result

    def _count(self, label: str, launches: int) -> None:
        self.tally.launches[label] += launches
        if not self.is_replaying:
            self.tally.eager_launches[label] += launches

    def launch(self, kernel: Any, args: tuple, constants: dict) -> None:
        self._count(kernel.__name__, 1)
        named = dict(zip(kernel.arg_names, args, strict=False)) | constants
        self.tally.bytes_moved += sum(_bytes_touched(name, named) for name in named if torch.is_tensor(named[name]))
        kinds = tuple(value.dtype if torch.is_tensor(value) else type(value) for value in args)
        self.variants.setdefault((kernel, kinds, *constants.items()), (kernel, args, constants))


def _tensors(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _bytes_touched(name: str, named: dict[str, Any]) -> float:
    """All of a kernel's argument, except for the tables of which it uses a part."""
    tensor = named[name]
    if name == "cache":
        positions = len(named.get("slot_mapping", ()))
        if "block_table" in named:
            positions = len(named["seq_lens"]) * min(named["window"], named["table_width"] * BLOCK_SIZE, POSITIONS)
        return positions * tensor[0].nbytes / BLOCK_SIZE
    if name == "weight" and tensor.ndim == 3:
        choices = max(len(named["x"]), len(named["out"]))
        return min(choices, len(tensor)) * tensor[0].nbytes
    return len(named["reals"]) * tensor[0].nbytes if name == "history" else tensor.nbytes


class _Literals(TorchFunctionMode):
    """A tensor made on the device from a list, as an index too, is a blocking copy, which no operator shows."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_literal = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result.is_meta
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            is_literal = any(isinstance(index, list) for index in (args[1] if type(args[1]) is tuple else args[1:2]))
        if is_literal:
            self._tracer.tally.syncs["blocking copy to the device"] += 1
        return result


@contextmanager
def tracing() -> Iterator[Tracer]:
    """Meanwhile, stages built on `DEVICE` get the Triton kernels and no weights. A graph's replay runs its step."""
    tracer = Tracer()

    def capture(step: Any, inputs: tuple) -> Any:
        with counting(inside := Tracer()):
            step(*inputs)
        if inside.tally.syncs or inside.tally.launches["upload"]:
            raise RuntimeError("A graph cannot hold a copy between the host and the device.")
        tracer.captured += 1

        def replay() -> Any:
            with mock.patch.object(tracer, "is_replaying", True):
                return step(*inputs)

        return replay

    def graphs(kernels: Any, wanted: bool, max_rows: int) -> Graphs:
        return Graphs(kernels, capture if wanted else None, max_rows)

    with (
        mock.patch.object(
            triton.KernelInterface, "__getitem__", lambda self, grid: lambda *a, **k: tracer.launch(self, a, k)
        ),
        mock.patch.object(replica, "load_kernels", CudaKernels),
        mock.patch.object(CudaKernels, "warm_up", lambda self, work: work()),
        mock.patch.object(Graphs, "on", graphs),
        # The solver's steps are all alike, and slow to trace.
        mock.patch("ray_omni.models.qwen2_5_omni.dit._TIMES", 3),
        # transformers' encoders read their inputs' sizes from the device.
        mock.patch("ray_omni.engines.torch.text_engine.check_encoders"),
        mock.patch.multiple(Checkpoint, read=lambda *args: None, _read_parts=lambda *args: None),
    ):
        yield tracer


@contextmanager
def counting(tracer: Tracer) -> Iterator[None]:
    with _Literals(tracer), tracer:
        yield


class _Card:
    """Stands for Triton's driver, which a build asks only what it is for."""

    def __init__(self, capability: int) -> None:
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


def build(tracer: Tracer, capability: int) -> int:
    """Compile every variant to machine code, as its launch would. Gives the most shared memory that one needs."""
    triton.runtime.driver.set_active(_Card(capability))
    most = 0
    for kernel, args, constants in tracer.variants.values():
        built = kernel.warmup(*args, grid=(1,), **constants)
        if not built.asm["cubin"] or built.metadata.shared > 1024 * SHARED_MEMORY_KB[capability]:
            raise RuntimeError(f"{kernel.__name__} {constants} needs {built.metadata.shared} bytes on sm{capability}.")
        most = max(most, built.metadata.shared)
    return most
