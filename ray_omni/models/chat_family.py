"""What the families with a thinker share: choosing its engine, and building it."""

from abc import abstractmethod
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from ray_omni.engines.base import Engine, EngineSpec
from ray_omni.engines.settings import ThinkerSettings
from ray_omni.engines.torch.text_engine import TextModel, TorchEngine
from ray_omni.engines.vllm.support import check_supported
from ray_omni.models.chat.format import ChatFormat
from ray_omni.models.family import Family, StageSpec
from ray_omni.models.reference import Reference
from ray_omni.models.replica import Replica
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.settings import Settings
from ray_omni.stages.thinker import ThinkerStage

#: For a checkpoint whose generation_config.json does not say.
_MILD_SAMPLING = {"temperature": 0.7, "top_p": 1.0, "top_k": 50, "repetition_penalty": 1.0}


class ChatFamily(Family):
    #: See `EngineSpec.capture_layer`.
    capture_layer: int | None = None

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.thinker = self.stage_settings("thinker", ThinkerSettings)

    @property
    @abstractmethod
    def chat(self) -> ChatFormat: ...

    @abstractmethod
    def max_positions(self) -> int: ...

    @abstractmethod
    def text_model(self, replica: Replica) -> TextModel:
        """The thinker, for the torch engine."""

    @abstractmethod
    def reference(self, device: torch.device) -> Reference: ...

    def thinker_stage(self, gpu_share: float) -> StageSpec:
        # int8 runs only on a CPU. There a thinker may take every core, since its extra threads give way to other work.
        share = 0 if self.thinker.quantization else gpu_share
        return StageSpec("thinker", self.thinker, self._build_thinker, share, core_share=1, caches_conversations=True)

    def thinker_defaults(self) -> Sampling:
        return Sampling(**{name: self._generation_config.get(name, mild) for name, mild in _MILD_SAMPLING.items()})

    def check(self) -> None:
        engines = self._engines()
        if len(engines) > 1:
            raise ConfigError("stages.thinker.engine: set it, since only one of the thinker's two pools has a GPU")
        if "vllm" in engines:
            check_supported(self.thinker)
        elif self.thinker.vllm_args:
            raise ConfigError("stages.thinker.vllm_args: the thinker runs on the torch engine")
        elif self.thinker.quantization and any(self._gpus()):
            raise ConfigError("stages.thinker.quantization: only for a thinker on the CPU, with `gpus: 0`")
        super().check()

    def is_tensor_parallel(self, pool: PoolId) -> bool:
        return pool.stage == "thinker" and "vllm" in self._engines()

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        return self.checkpoint.json("generation_config.json", optional=True)

    def _gpus(self) -> list[float | None]:
        return [pool.gpus for pool in (self.thinker, self.thinker.prefill) if pool]

    def _engines(self) -> set[str]:
        return {self._engine_name(torch.cuda.is_available() if gpus is None else gpus > 0) for gpus in self._gpus()}

    def _engine_name(self, on_gpu: bool) -> str:
        suits_vllm = on_gpu and not self.thinker.quantization and find_spec("vllm")
        return self.thinker.engine or ("vllm" if suits_vllm else "torch")

    def _build_thinker(self, replica: Replica) -> ThinkerStage:
        listed = self._generation_config.get("eos_token_id")
        eos = {self.chat.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
        eos.discard(None)
        return ThinkerStage(replica.pool, self._build_engine(replica), self.chat.decode, self.chat.vocabulary(eos), eos)

    def _build_engine(self, replica: Replica) -> Engine:
        where = (replica.dtype, replica.device, replica.settings)
        spec = EngineSpec(self.checkpoint.name, *where, self.thinker, self.capture_layer, self.checkpoint.revision)
        if self._engine_name(replica.device.type == "cuda") == "torch":
            return TorchEngine(self.text_model(replica), spec, replica.graphs())
        # By name, because models must import without vLLM.
        with torch.inference_mode(False):
            return import_module("ray_omni.engines.vllm.engine").VllmEngine(spec)
