"""A thinker whose weights are loaded here, on the torch engine or on vLLM."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
import torch

from ray_omni.common.errors import BadRequest, ConfigError
from ray_omni.engines.base import Engine, EngineSpec
from ray_omni.engines.footprint import Footprint
from ray_omni.engines.prompt import MediaItem, Prompt
from ray_omni.engines.settings import EngineSettings, ThinkerSettings
from ray_omni.engines.torch.text_engine import TorchEngine
from ray_omni.engines.torch.text_model import TextModel
from ray_omni.engines.vllm.support import check_supported
from ray_omni.loading.quantised import Scheme, scheme_of
from ray_omni.media.items import Audio, Image, Video
from ray_omni.parts.generation_config import GenerationConfig
from ray_omni.parts.part import PartConfig
from ray_omni.parts.plans.choosing import plan_choice
from ray_omni.parts.plans.thinking import plan_thinking
from ray_omni.parts.replica import Replica
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.parts.thinker import Thinker
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.graph import Plan, PoolId
from ray_omni.pipeline.protocol.request import Message, Part, Request
from ray_omni.stages.thinker import ThinkerStage
from ray_omni.text.chat.format import ChatFormat
from ray_omni.text.choice.transcript import write_transcript

#: vLLM's workspace for attention.
_VLLM_WORKSPACE_BYTES = 394 * 2**20
#: An allowance for vLLM's CUDA graphs.
_VLLM_GRAPH_BYTES = 384 * 2**20


class EngineThinker(Thinker):
    """A subclass supplies the model. This class chooses the engine, and brings the KV cache and the prefill pool."""

    #: The keys of `stages.thinker`.
    settings_type: ClassVar[type[ThinkerSettings]] = ThinkerSettings
    #: The layer whose hidden states a talker reads. See `EngineSpec.capture_layer`.
    capture_layer: int | None = None
    #: Whether it runs on vLLM where it can, if the config names no engine.
    prefers_vllm: ClassVar[bool] = True

    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        self.settings = config.stage_settings("thinker", self.settings_type)

    @property
    @abstractmethod
    def chat(self) -> ChatFormat:
        """The tokenizer and the chat template."""

    @abstractmethod
    def text_model(self, replica: Replica[EngineSettings]) -> TextModel:
        """Load the model for the torch engine."""

    @abstractmethod
    def model_footprint(self, replica: Replica[EngineSettings], scheme: Scheme | None) -> Footprint:
        """The footprint on the torch engine. With a `scheme`, the weights are counted as they are quantised."""

    def write_prompt(self, request: Request) -> Prompt:
        return self.with_media(self.chat.prompt(request.messages, request), request.messages)

    def with_media(self, template_ids: list[int], messages: Sequence[Message]) -> Prompt:
        """The prompt for the chat template's tokens, which have one placeholder for each media part of the messages."""
        return Prompt(template_ids)

    def check_torch_can_read(self, scheme: Scheme) -> None:
        """Refuse a quantised checkpoint that the torch engine cannot load."""
        raise ConfigError(
            f"model: {self.config.model} is quantised with {scheme.method}, which needs a thinker on vLLM. "
            "Install the vllm extra and give the thinker a GPU, or use the original checkpoint."
        )

    @cached_property
    def scheme(self) -> Scheme | None:
        """How the checkpoint is quantised, if it is."""
        return scheme_of(self.checkpoint.json("config.json"))

    @cached_property
    def generation(self) -> GenerationConfig:
        return GenerationConfig(self.checkpoint, self.settings.generation_config)

    def stages(self) -> list[StageSpec]:
        # int8 runs only on a CPU, so the planner must give such a thinker no GPU.
        footprint = None if self.settings.quantization else self._footprint
        # On a CPU the thinker may take every core, since its extra threads give way to other work.
        stage = StageSpec("thinker", self.settings, self._build, footprint, core_share=1, caches_conversations=True)
        return [stage]

    def describe(self, info: ModelInfo) -> ModelInfo:
        _ = self.generation  # The first request should not wait for this file.
        return replace(info, abilities=info.abilities | {"chat"}, context=self.chat.context)

    def plan_answer(self, request: Request) -> Plan:
        def plan_words(request: Request) -> Plan:
            return self.plan_prompt(request, self.write_prompt(request), talker_reads_text=True)

        return self.plan_turn(request, plan_words)

    def plan_turn(self, request: Request, plan_answer: Callable[[Request], Plan]) -> Plan:
        """Plan the answer, after a choice step if this model needs one for the request's tools."""
        if not self.chat.needs_choice_step(request):
            return plan_answer(request)
        template_ids = self.chat.open_ended_prompt(*write_transcript(request.messages, request.tools))
        prompt = self.with_media(template_ids, request.messages)
        return plan_choice(request, prompt, plan_answer, self.chat.context, self.settings.check_arguments)

    def plan_prompt(
        self, request: Request, prompt: Prompt, given: list[int] | None = None, talker_reads_text: bool = False
    ) -> Plan:
        """Plan the answer to a prompt. With `given`, the thinker is forced along those tokens."""
        flow = self.config.settings.flow
        return plan_thinking(request, prompt, self.generation.sampling, self.chat, flow, given, talker_reads_text)

    def split(self, text: str) -> list[Any]:
        return self.chat.split(text)

    def check(self) -> None:
        engines = self._engines()
        if len(engines) > 1:
            raise ConfigError("stages.thinker.engine: set it, since only one of the thinker's two pools has a GPU")
        if "vllm" in engines:
            check_supported(self.settings)
        elif self.settings.vllm_args:
            raise ConfigError("stages.thinker.vllm_args: the thinker runs on the torch engine")
        elif self.settings.quantization and any(pool.gpus for pool in self._pools()):
            raise ConfigError("stages.thinker.quantization: only for a thinker on the CPU, with `gpus: 0`")

    def check_files(self) -> None:
        super().check_files()
        _ = self.generation  # Reading it refuses a way of generating that is not supported.
        if self.scheme and "torch" in self._engines():
            self.check_torch_can_read(self.scheme)

    def is_tensor_parallel(self, pool: PoolId) -> bool:
        return pool.stage == "thinker" and "vllm" in self._engines()

    @staticmethod
    def is_on_gpu(pool: EngineSettings) -> bool:
        return torch.cuda.is_available() if pool.gpus is None else pool.gpus > 0

    def _pools(self) -> list[EngineSettings]:
        return [pool for pool in (self.settings, self.settings.prefill) if pool]

    def _engines(self) -> set[str]:
        """The engines that the thinker's pools would use."""
        return {self._engine_name(self.is_on_gpu(pool)) for pool in self._pools()}

    def _engine_name(self, on_gpu: bool) -> str:
        if self.settings.engine:
            return self.settings.engine
        suits_vllm = self.prefers_vllm and on_gpu and not self.settings.quantization and find_spec("vllm")
        return "vllm" if suits_vllm else "torch"

    def _footprint(self, replica: Replica[EngineSettings]) -> Footprint:
        if self._engine_name(on_gpu=True) == "torch":
            return self.model_footprint(replica, None)
        return self._vllm_footprint(replica)

    def _vllm_scheme(self) -> Scheme | None:
        if not self.scheme and self.settings.vllm_args.get("quantization"):
            # vLLM quantises such a model to FP8 as it loads it.
            return scheme_of({"quantization_config": {"quant_method": "fp8"}})
        return self.scheme

    def _vllm_footprint(self, replica: Replica[EngineSettings]) -> Footprint:
        arguments = self.settings.vllm_args
        footprint = self.model_footprint(replica, self._vllm_scheme())

        stepping = footprint.stepping + _VLLM_WORKSPACE_BYTES
        if replica.settings.cuda_graphs:
            stepping += _VLLM_GRAPH_BYTES

        # vLLM will not start unless its KV cache holds one request of `max_model_len`.
        context = arguments.get("max_model_len")
        if not isinstance(context, int) or context <= 0:
            context = footprint.least_tokens
        least_tokens = replica.settings.kv_cache_tokens or context
        return replace(footprint, stepping=stepping, least_tokens=least_tokens, sizes_own_cache=True)

    def _build(self, replica: Replica[EngineSettings]) -> ThinkerStage:
        generation = self.generation
        end_tokens = {self.chat.tokenizer.eos_token_id, *generation.eos_tokens} - {None}
        return ThinkerStage(
            replica.pool,
            self._build_engine(replica),
            self.chat.decode,
            self.chat.vocabulary(end_tokens),
            end_tokens,
            stop_strings=generation.stop_strings,
            suppressed_tokens=generation.suppressed_tokens,
        )

    def media_samples(self) -> list[MediaItem]:
        """A small item of each kind of media that the thinker takes, as a request would bring it."""
        pixels = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
        sound = Audio(np.sin(np.arange(8000, dtype=np.float32) / 8), 16_000)
        parts: dict[str, Part] = {"audio": sound, "image": Image(pixels[0]), "video": Video(pixels, 1)}
        samples = []
        for kind in sorted(self.describe(ModelInfo(self.config.model, frozenset())).inputs):
            # A chat template may have no place for some kind. Requests that have it are refused in the same way.
            with suppress(BadRequest):
                samples.append(self.write_prompt(Request([Message("user", [parts[kind]])])).media[0])
        return samples

    def _build_engine(self, replica: Replica[EngineSettings]) -> Engine:
        spec = EngineSpec(
            self.checkpoint.name,
            replica.dtype,
            replica.device,
            replica.settings,
            self.settings,
            self.capture_layer,
            self.checkpoint.revision,
            replica.footprint,
            self.media_samples(),
            self._vllm_scheme(),
        )
        if self._engine_name(on_gpu=replica.device.type == "cuda") == "torch":
            return TorchEngine(self.text_model(replica), spec, replica.graphs())
        with torch.inference_mode(False):
            # The import is late because vLLM is optional.
            from ray_omni.engines.vllm.engine import VllmEngine

            return VllmEngine(spec)
