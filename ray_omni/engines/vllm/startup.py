"""Turns an EngineSpec into a running vLLM that has passed its checks."""

import dataclasses
from typing import Any

import torch
from vllm import EngineArgs, ModelRegistry
from vllm.config import KVTransferConfig, VllmConfig
from vllm.transformers_utils.config import get_config, uses_mrope
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from ray_omni.common.errors import ConfigError
from ray_omni.engines.base import EngineSpec, Generation
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.torch.long_rope import long_rope_threshold
from ray_omni.engines.vllm import connector, model
from ray_omni.engines.vllm.defaults import moe_backend, with_prefill_graphs
from ray_omni.engines.vllm.driver import CoreDriver
from ray_omni.engines.vllm.memory import memory_arguments
from ray_omni.engines.vllm.rotary import MOST_POSITIONS
from ray_omni.engines.vllm.sampling import MaskingScheduler, SeededSampler
from ray_omni.pipeline.protocol.request import Sampling

_BLOCK_SIZE = 16
#: The probe's prompt and answer, in tokens.
_PROBE = 5


def start(spec: EngineSpec) -> CoreDriver:
    config = _configure(spec)
    if config.model_config.is_hybrid or config.model_config.is_attention_free:
        raise ConfigError("stages.thinker.engine: vllm does not support models with recurrent layers")
    _check_long_rope(config)
    # vLLM turns this off on a CPU, where it gains nothing. The tests run there, and must take the GPU's path.
    config.scheduler_config.async_scheduling = spec.thinker.vllm_args.get("async_scheduling", True)
    core = EngineCore(config, Executor.get_class(config), collect_stats=False)
    driver = CoreDriver(core, spec.capture_layer is not None, takes_media=bool(spec.media_samples))
    if spec.thinker.prefill and not all(core.collective_rpc(connector.is_portable)):
        raise ConfigError("stages.thinker.prefill: on vLLM, only models with plain full attention can be split")
    if spec.media_samples:
        _check_media(core, spec)
    if spec.capture_layer is not None:
        _check_hidden_states(driver, core, spec.dtype)
    else:
        _generate(driver, list(range(_PROBE)), 2)  # This warms the engine up.
    core.reset_prefix_cache()
    driver.counts.clear()
    return driver


def _check_media(core: EngineCore, spec: EngineSpec) -> None:
    described = core.vllm_config.model_config
    # An answer counts on from the last position of its media.
    if (most := MOST_POSITIONS - described.hf_text_config.max_position_embeddings) < described.max_model_len:
        raise ConfigError(f"stages.thinker.vllm_args.max_model_len: with media, set it to at most {most}")
    for fault in core.collective_rpc(model.encoder_fault, args=(spec.media_samples,)):
        if fault:
            raise ConfigError(fault)


def _check_long_rope(config: VllmConfig) -> None:
    """vLLM chooses LongRoPE's rotation once, by its context, so a long context would change every short answer."""
    threshold = long_rope_threshold(config.model_config.hf_config)
    if threshold and config.model_config.max_model_len > threshold:
        raise ConfigError(
            f"stages.thinker.vllm_args.max_model_len: set it to at most {threshold}. Above that, vLLM gives short "
            "requests this model's rotation for long ones. For longer requests, set `engine: torch`."
        )


def _configure(spec: EngineSpec) -> VllmConfig:
    extra = spec.thinker.vllm_args
    if unknown := sorted(extra.keys() - {field.name for field in dataclasses.fields(EngineArgs)}):
        raise ConfigError(f"stages.thinker.vllm_args.{unknown[0]}: vLLM has no such argument")
    described = get_config(spec.model, extra.get("trust_remote_code", False), extra.get("revision", spec.revision))
    engine_args = EngineArgs(**_arguments(spec, described))
    if spec.capture_layer is None and not uses_mrope(described):
        return engine_args.create_engine_config()

    # The subclass must be registered first: vLLM remembers the class that it finds while it makes its config.
    architecture = described.architectures[0]
    stock = ModelRegistry.models[architecture].load_model_cls()
    ModelRegistry.register_model(architecture, model.subclass(stock))
    config = engine_args.create_engine_config()
    if (spec.pool.gpus or 1) > 1:  # Each worker process has a registry of its own.
        config.model_config.model_class_overrides = {architecture: model.subclass_path(stock)}
    return config


def _arguments(spec: EngineSpec, described: Any) -> dict[str, Any]:
    """vLLM's arguments, for the model that has the transformers config `described`."""
    pool = spec.pool
    extra = spec.thinker.vllm_args
    gpus = pool.gpus or 1
    memory = {}
    if spec.footprint:
        hidden_size = 0 if spec.capture_layer is None else described.get_text_config().hidden_size
        card_bytes = torch.cuda.get_device_properties(0).total_memory
        memory = memory_arguments(spec, card_bytes, state_bytes=hidden_size * spec.dtype.itemsize)
    arguments = {
        "model": spec.model,
        "revision": spec.revision,
        "dtype": str(spec.dtype).removeprefix("torch."),
        "tensor_parallel_size": max(int(gpus), 1),
        "distributed_executor_backend": "mp" if gpus > 1 else "uni",
        **memory,
        # This means the model's own limit, or as much as the cache can hold.
        "max_model_len": -1,
        "max_num_seqs": min(pool.max_requests, pool.max_batch_tokens),
        "max_num_batched_tokens": pool.max_batch_tokens,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": pool.prefix_caching,
        "enforce_eager": not pool.cuda_graphs or spec.device.type == "cpu",
        "async_scheduling": True,
        # The connector holds on to the cache's tensors, so they must not grow.
        "enable_extensible_kv_cache": False,
        # The ingress has processed the media already.
        "mm_device_do_normalize": False,
        "mm_processor_cache_gb": 0,
        # It would encode the largest video that the model allows in one piece, which we never do.
        "skip_mm_profiling": True,
        "logits_processors": [SeededSampler],
        "scheduler_cls": MaskingScheduler,
        "kv_transfer_config": KVTransferConfig(
            kv_connector="KvConnector", kv_connector_module_path=connector.__name__, kv_role="kv_both"
        ),
        **extra,
        # This is part of the compile cache's key, so a graph that was compiled for another capture layer is not reused.
        "additional_config": {
            **extra.get("additional_config", {}),
            model.CAPTURE_LAYER: spec.capture_layer,
            model.TAKES_MEDIA: bool(spec.media_samples),
        },
    }
    if pool.kv_cache_tokens:
        size = arguments.setdefault("block_size", _BLOCK_SIZE)
        arguments["num_gpu_blocks_override"] = pool.kv_cache_tokens // size + 1  # vLLM reserves one block.
    if spec.device.type == "cuda" and "moe_backend" not in extra.get("kernel_config", {}):
        arguments.setdefault("moe_backend", moe_backend(spec.scheme, torch.cuda.get_device_capability()))
    if isinstance(compilation := arguments.get("compilation_config", {}), dict):
        if uses_mrope(described):
            # vLLM's own kernel, in place of what the compiler makes of the interleaved layout.
            compilation = {"custom_ops": ["+rotary_embedding"], **compilation}
        arguments["compilation_config"] = with_prefill_graphs(compilation, pool.max_batch_tokens)
    return arguments


def _generate(driver: CoreDriver, token_ids: list[int], count: int) -> tuple[list[int], list[torch.Tensor]]:
    """Sample tokens that are all but random, so that no two positions have like hidden states."""
    prompt = Prompt(token_ids, captured_positions=list(range(len(token_ids))), captures_answer=True)
    driver.add(Generation("probe", prompt, Sampling(temperature=100, seed=0)))
    tokens: list[int] = []
    hidden_states: list[torch.Tensor] = []
    while len(tokens) < count:
        for output in driver.step(["probe"]):
            if output.error:
                raise output.error
            if output.token is not None:
                tokens.append(output.token)
            if output.hidden_states is not None:
                hidden_states.append(output.hidden_states)
    driver.remove("probe")
    return tokens, hidden_states


def _check_hidden_states(driver: CoreDriver, core: EngineCore, dtype: torch.dtype) -> None:
    """Compare the hidden states of a prefill and of some decode steps, as served, with those of an eager pass."""
    config = core.vllm_config
    prompt = list(range(_PROBE))
    answer, hidden_states = _generate(driver, prompt, _PROBE + 1)
    served = torch.cat(hidden_states).float()
    core.reset_prefix_cache()

    # Where it can be, the eager batch is larger than any graph, so that vLLM itself has none to replay.
    largest_graph = config.compilation_config.max_cudagraph_capture_size or 0
    length = min(largest_graph + 1, config.scheduler_config.max_num_batched_tokens, driver.context - 1)
    token_ids = prompt + answer
    core.collective_rpc(connector.record_eagerly, args=(True,))
    _generate(driver, token_ids + [0] * (length - len(token_ids)), 1)
    recorded = core.collective_rpc(connector.record_eagerly, args=(False,))[0]
    if not recorded:
        raise ConfigError("stages.thinker.cuda_graphs: vLLM ran no eager pass to check its hidden states by")
    eager = torch.cat(recorded)[: len(served)].float()

    # In half precision a near-tie between experts can move one hidden state a long way, hence the median.
    errors = (served - eager).norm(dim=-1) / eager.norm(dim=-1)
    worst = errors.view(2, _PROBE).median(-1).values.max().item()
    if not worst < (0.01 if dtype == torch.float32 else 0.1):
        raise ConfigError(
            f"stages.thinker.cuda_graphs: vLLM's hidden states are {worst:.0%} away from an eager pass, so the "
            "speech would be wrong. Set `cuda_graphs: false` or `engine: torch`."
        )
