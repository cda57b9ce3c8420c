"""What the families with a thinker share: choosing its engine, and building it."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import ClassVar

import torch

from ray_omni.engines.base import Engine, EngineSpec
from ray_omni.engines.footprint import Footprint
from ray_omni.engines.settings import ThinkerSettings
from ray_omni.engines.torch.text_engine import TextModel, TorchEngine
from ray_omni.engines.vllm.support import check_supported
from ray_omni.models.chat.format import ChatFormat
from ray_omni.models.family import Family, StageSpec
from ray_omni.models.generation_config import GenerationConfig
from ray_omni.models.quantised import Scheme, scheme_of
from ray_omni.models.reference import Reference
from ray_omni.models.replica import Replica
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.settings import Settings
from ray_omni.stages.thinker import ThinkerStage

#: vLLM's workspace for attention, and an allowance for its graphs.
_VLLM_WORKSPACE_BYTES, _VLLM_GRAPH_BYTES = 394 * 2**20, 384 * 2**20


class ChatFamily(Family):
    thinker_settings: ClassVar[type[ThinkerSettings]] = ThinkerSettings
    #: See `EngineSpec.capture_layer`.
    capture_layer: int | None = None

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.thinker = self.stage_settings("thinker", self.thinker_settings)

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

    @abstractmethod
    def thinker_footprint(self, replica: Replica, scheme: Scheme | None) -> Footprint:
        """On the torch engine, but for weights that stay quantised by `scheme`."""

    def thinker_stage(self) -> StageSpec:
        # int8 runs only on a CPU. There a thinker may take every core, since its extra threads give way to other work.
        size = None if self.thinker.quantization else self._footprint
        return StageSpec("thinker", self.thinker, self._build_thinker, size, core_share=1, caches_conversations=True)

    def thinker_defaults(self) -> Sampling:
        return self.generation.sampling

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

    def check_files(self) -> None:
        self.checkpoint.check_has_weights()
        self.thinker_defaults()  # Reading them refuses a way of generating that is not supported.
        if self.scheme and "torch" in self._engines():
            self.check_torch_can_read()

    def check_torch_can_read(self) -> None:
        """For a quantised checkpoint."""
        raise ConfigError(
            f"model: {self.settings.model} is quantised with {self.scheme and self.scheme.method}, which needs a "
            "thinker on vLLM. Install the vllm extra and give the thinker a GPU, or use the original checkpoint."
        )

    @cached_property
    def scheme(self) -> Scheme | None:
        return scheme_of(self.checkpoint.json("config.json"))

    def is_tensor_parallel(self, pool: PoolId) -> bool:
        return pool.stage == "thinker" and "vllm" in self._engines()

    @cached_property
    def generation(self) -> GenerationConfig:
        return GenerationConfig(self.checkpoint, self.thinker.generation_config)

    def _gpus(self) -> list[float | None]:
        return [pool.gpus for pool in (self.thinker, self.thinker.prefill) if pool]

    def _engines(self) -> set[str]:
        return {self._engine_name(torch.cuda.is_available() if gpus is None else gpus > 0) for gpus in self._gpus()}

    def _engine_name(self, on_gpu: bool) -> str:
        suits_vllm = on_gpu and not self.thinker.quantization and find_spec("vllm")
        return self.thinker.engine or ("vllm" if suits_vllm else "torch")

    def _footprint(self, replica: Replica) -> Footprint:
        if self._engine_name(on_gpu=True) == "torch":
            return self.thinker_footprint(replica, None)
        arguments = self.thinker.vllm_args
        asked = arguments.get("quantization") and scheme_of({"quantization_config": {"quant_method": "fp8"}})
        own = self.thinker_footprint(replica, self.scheme or asked or None)
        context = limit if isinstance(limit := arguments.get("max_model_len"), int) and limit > 0 else own.least_tokens
        graphs = _VLLM_GRAPH_BYTES * replica.settings.cuda_graphs
        least = replica.settings.kv_cache_tokens or context
        return replace(own, stepping=own.stepping + _VLLM_WORKSPACE_BYTES + graphs, least_tokens=least)

    def _build_thinker(self, replica: Replica) -> ThinkerStage:
        generation = self.generation
        eos = {self.chat.tokenizer.eos_token_id, *generation.eos_tokens} - {None}
        return ThinkerStage(
            replica.pool,
            self._build_engine(replica),
            self.chat.decode,
            self.chat.vocabulary(eos),
            eos,
            stop_strings=generation.stop_strings,
            suppressed_tokens=generation.suppressed_tokens,
        )

    def _build_engine(self, replica: Replica) -> Engine:
        where = (replica.dtype, replica.device, replica.settings)
        spec = EngineSpec(self.checkpoint.name, *where, self.thinker, self.capture_layer, self.checkpoint.revision)
        if self._engine_name(replica.device.type == "cuda") == "torch":
            return TorchEngine(self.text_model(replica), spec, replica.graphs())
        # By name, because models must import without vLLM.
        with torch.inference_mode(False):
            footprint = self.footprint(str(replica.pool)) if replica.device.type == "cuda" else None
            return import_module("ray_omni.engines.vllm.engine").VllmEngine(replace(spec, footprint=footprint))
