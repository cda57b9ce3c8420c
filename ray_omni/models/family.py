"""What a model family supplies: a frontend for the ingress, and the stages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from ray_omni.engines.base import Engine, EngineSpec
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.text_engine import TextModel, TorchEngine
from ray_omni.kernels import Kernels, load_kernels
from ray_omni.models.chat import ChatFormat
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.reference import Reference
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.protocol.messages import Prompt
from ray_omni.pipeline.protocol.request import Audio, Message, Sampling
from ray_omni.pipeline.worker.stage import Stage
from ray_omni.stages.thinker import ThinkerStage

if TYPE_CHECKING:
    from ray_omni.pipeline.settings import Pool, Settings


@dataclass(frozen=True)
class Replica:
    """Where one replica runs."""

    name: str
    pool: Pool
    device: torch.device
    dtype: torch.dtype

    @cached_property
    def kernels(self) -> Kernels:
        return load_kernels(self.device, self.dtype)

    def weight_dtype(self, checkpoint: Checkpoint, prefix: str) -> torch.dtype:
        """For weights that only kernels will use. The CPU's widen bfloat16 as they go, which loses nothing."""
        return torch.bfloat16 if self.device.type == "cpu" and checkpoint.stores_bfloat16(prefix) else self.dtype

    def load(self, checkpoint: Checkpoint, build: Callable[[], Any], prefix: str) -> Any:
        return checkpoint.load(build, prefix, self.device, self.weight_dtype(checkpoint, prefix))

    def graphs(self) -> Graphs:
        # A prefill pool takes no single steps.
        wanted = self.pool.cuda_graphs and not self.name.endswith("_prefill")
        return Graphs.on(self.kernels, wanted, self.pool.max_requests)


class Family(ABC):
    """A `Frontend` that can also build stages. Making one reads configs and the tokenizer, but no weights."""

    samples_codes: bool = True
    #: The keys under `stages` that mean nothing to this family, and so are refused.
    unused_keys: ClassVar[tuple[str, ...]]
    #: The stages that gain from a GPU, with the share of one that each gets when all must use the same.
    gpu_shares: ClassVar[dict[str, float]]
    #: See `EngineSpec.capture_layer`.
    capture_layer: int | None = None
    reference_class: ClassVar[type[Reference]]

    info: ModelInfo
    frame_seconds: float
    defaults: dict[str, Sampling]
    chat: ChatFormat

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint = checkpoint
        self.settings = settings
        self.stages = self.stages_of(checkpoint)
        self.generation_config = checkpoint.json("generation_config.json", optional=True)

    @classmethod
    @abstractmethod
    def stages_of(cls, checkpoint: Checkpoint) -> tuple[str, ...]: ...

    @abstractmethod
    def prompt(self, messages: Sequence[Message], speak: bool) -> Prompt: ...

    def download(self) -> None:
        """Fetch every stage's weights now, where the user can watch."""
        self.checkpoint.download_weights()

    def clips(self, clips: Sequence[Audio]) -> Prompt:
        raise NotImplementedError("This family has no listener.")

    def tokenize(self, text: str) -> list[int]:
        return self.chat.tokenize(text)

    def reading_messages(self, text: str) -> list[Message]:
        return [Message("user", "Read the text aloud.")]

    @abstractmethod
    def text_model(self, replica: Replica) -> TextModel:
        """The thinker, for the torch engine."""

    @abstractmethod
    def speech_stage(self, replica: Replica) -> Stage:
        """Any stage but the thinker."""

    def dtype_on(self, device: torch.device) -> torch.dtype:
        return getattr(torch, self.settings.dtype or ("float32" if device.type == "cpu" else "bfloat16"))

    def reference(self, device: torch.device) -> Reference:
        return self.reference_class(self.checkpoint.name, device, self.dtype_on(device))

    @torch.inference_mode()
    def build_stage(self, name: str, device: torch.device, threads: int = 1) -> Stage:
        pool = self.settings.pool(name)
        gpus = float(device.type != "cpu") if pool.gpus is None else pool.gpus
        pool = pool.model_copy(update={"gpus": gpus, "threads": pool.threads or threads})
        replica = Replica(name, pool, device, self.dtype_on(device))
        if not name.startswith("thinker"):
            return self.speech_stage(replica)
        listed = self.generation_config.get("eos_token_id")
        eos = {self.chat.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
        return ThinkerStage(name, self._engine(replica), self.chat.decode, eos - {None})

    def thinker_defaults(self) -> Sampling:
        """The checkpoint's own choices, and mild sampling where it has none."""
        mild = {"temperature": 0.7, "top_p": 1.0, "top_k": 50, "repetition_penalty": 1.0}
        return Sampling(**{name: self.generation_config.get(name, value) for name, value in mild.items()})

    def _engine(self, replica: Replica) -> Engine:
        thinker = self.settings.stages.thinker
        spec = EngineSpec(
            self.checkpoint.name, replica.dtype, replica.device, replica.pool, thinker, self.capture_layer
        )
        if thinker_engine(self.settings, replica.device.type == "cuda") == "vllm":
            # By name, because models must import without vLLM.
            with torch.inference_mode(False):
                return import_module("ray_omni.engines.vllm.engine").VllmEngine(spec)
        return TorchEngine(self.text_model(replica), spec, replica.graphs())


def thinker_engine(settings: Settings, on_gpu: bool) -> str:
    thinker = settings.stages.thinker
    return thinker.engine or ("vllm" if on_gpu and find_spec("vllm") and not thinker.quantization else "torch")


def at_rate(audio: Audio, rate: int) -> torch.Tensor:
    import soxr  # Here, so that the stages run where only torch and transformers are installed.

    samples = audio.samples.astype("float32")
    return torch.from_numpy(samples if audio.sample_rate == rate else soxr.resample(samples, audio.sample_rate, rate))
