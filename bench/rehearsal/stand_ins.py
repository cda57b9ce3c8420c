"""Takes the arithmetic out of a replica. Its stage, its scheduler and the host's work for each step stay real."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from ray import serve

from bench.rehearsal.device import PacedDevice, wait_until
from bench.rehearsal.step_times import STEP_COSTS, StepCost
from ray_omni.cluster.neighbours import Neighbours
from ray_omni.cluster.object_store import ObjectStoreConnector
from ray_omni.engines.prompt import MediaItem
from ray_omni.engines.torch import runner
from ray_omni.engines.torch.graphs import Graphs, signature
from ray_omni.engines.torch.text_engine import TorchEngine
from ray_omni.kernels.operands import Convolution, Linear
from ray_omni.kernels.reference import Kernels, Step
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.parts import replica
from ray_omni.parts.family import Family
from ray_omni.pipeline.worker.stage import Stage, Task
from ray_omni.stages.frames import FrameStage
from ray_omni.stages.thinker import ThinkerStage

#: As JSON: the `model`, the `folder` for the devices' logs, and whether the replicas act as if on `separate_nodes`.
VARIABLE = "RAY_OMNI_REHEARSAL"
#: Every draw gives this, which is a letter to a thinker and a plain code to a talker.
_TOKEN = 64


class Connector(ObjectStoreConnector):
    """The usual connector. It is the one class that a config can name to every replica, so it brings the stand-ins."""

    def __init__(self) -> None:
        options = json.loads(os.environ[VARIABLE])
        Neighbours.is_available &= not options["separate_nodes"]
        pool = serve.get_replica_context().deployment
        if pool != "ingress":
            install(PacedDevice(Path(options["folder"], pool)), STEP_COSTS[options["model"]], pool.partition("_")[0])


class BlankKernels(Kernels):
    """Each result has the right shape, and costs next to nothing."""

    def linear(self, x: torch.Tensor, layer: Linear, add_to: torch.Tensor | None = None, **_: Any) -> torch.Tensor:
        return x.new_zeros(*x.shape[:-1], layer.outputs) if add_to is None else add_to

    def convolution(self, x: torch.Tensor, conv: Convolution, add_to: torch.Tensor | None = None) -> torch.Tensor:
        return self.linear(x[:, conv.reach :], conv.linear, add_to)

    def sample(self, logits: torch.Tensor, draws: Any, history: Any, out: torch.Tensor, stream: int = 0) -> Any:
        return out.fill_(_TOKEN)

    def _unchanged(self, x: torch.Tensor, *_: Any) -> torch.Tensor:
        return x

    rms_norm = project_qkv = attend_and_project = gated_mlp = experts = _unchanged


class PacedGraphs(Graphs):
    """Replaying a graph gives the device its time. A step that has no graph raises."""

    def __init__(self, kernels: Kernels, max_rows: int, device: PacedDevice, costs: dict[str, StepCost]) -> None:
        super().__init__(kernels, max_rows=max_rows)
        self.pads = True
        self._device = device
        self._costs = costs

    def compile(self, name: str, step: Step, shapes: Iterable[tuple], example: Callable, **_: Any) -> Step:
        examples = (example(*shape) for shape in shapes)
        outputs = {signature(inputs): tuple(map(torch.zeros_like, step(*inputs))) for inputs in examples}

        def replay(*inputs: Any) -> tuple[torch.Tensor, ...]:
            self.replayed += 1
            # Each step's first input has a row for each token or frame.
            done_at = self._device.launch(self._costs[name].seconds(len(inputs[0])))
            if name == "vocoder":
                wait_until(done_at)  # It reads its samples at once.
            return outputs[signature(inputs)]

        return replay


def install(device: PacedDevice, costs: dict[str, StepCost], stage_name: str) -> None:
    """Put the stand-ins in place, for as long as this process lives."""
    own = costs[stage_name]
    by_graph = {
        "decode step": own,
        "prompt step": own,
        "code predictor": costs["predictor"],
        "vocoder": costs["vocoder"],
    }
    build_stage = Family.build_stage
    finish = Stage.finish

    class PacedDownload(runner.Download):
        def __init__(self, tensor: torch.Tensor) -> None:
            super().__init__(tensor)
            self._done_at = device.free_at

        def wait(self) -> torch.Tensor:
            wait_until(self._done_at)
            return super().wait()

    def build_as_on_a_gpu(family: Family, *args: Any) -> Stage:
        stage = build_stage(family, *args)
        stage.shares_cores = False
        if isinstance(stage, FrameStage):
            stage.runner.looks_ahead = True
        elif isinstance(stage, ThinkerStage) and isinstance(stage.engine, TorchEngine):
            _pace_thinker(stage.engine, device, costs["encoder"])
        return stage

    def finish_and_note(stage: Stage, task: Task) -> None:
        device.note("visit", task.job.request_id, task.timings["start"], task.timings["first_output"])
        finish(stage, task)

    patches = [
        mock.patch.object(replica, "load_kernels", BlankKernels),
        mock.patch.object(Graphs, "on", lambda kernels, wanted, rows: PacedGraphs(kernels, rows, device, by_graph)),
        mock.patch.object(runner, "Download", PacedDownload),
        mock.patch.multiple(Checkpoint, read=lambda self, name, into: into.zero_(), _shards={}),
        mock.patch.object(Family, "build_stage", build_as_on_a_gpu),
        mock.patch.object(Stage, "finish", finish_and_note),
    ]
    for patch in patches:
        patch.start()


def _pace_thinker(engine: TorchEngine, device: PacedDevice, encoder: StepCost) -> None:
    def encode(item: MediaItem) -> torch.Tensor:
        device.launch(encoder.seconds(len(item.indices)))
        return torch.zeros(1, len(item.indices), engine.model.decoder.width, dtype=torch.bfloat16)

    engine.model = replace(engine.model, encode=encode)
    engine.runner.looks_ahead = True
