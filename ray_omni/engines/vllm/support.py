"""What the vLLM engine refuses, as far as the config alone can tell."""

import importlib.util

from ray_omni.common.errors import ConfigError
from ray_omni.engines.settings import ThinkerSettings

#: vLLM arguments that one of our own keys sets.
_SET_BY = {
    "model": "model",
    "dtype": "dtype",
    "tensor_parallel_size": "stages.thinker.gpus",
    "gpu_memory_utilization": "stages.thinker.memory_fraction",
    "num_gpu_blocks_override": "stages.thinker.kv_cache_tokens",
    "max_num_seqs": "stages.thinker.max_requests",
    "max_num_batched_tokens": "stages.thinker.max_batch_tokens",
    "enable_prefix_caching": "stages.thinker.prefix_caching",
    "enforce_eager": "stages.thinker.cuda_graphs",
    "kv_transfer_config": "stages.thinker.prefill",
}
#: The driver needs one token a step, one hidden state for each KV slot, and its own hooks. These would break that.
_UNSUPPORTED = {
    "async_scheduling_depth",
    "data_parallel_size",
    "decode_context_parallel_size",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_dbo",
    "enable_expert_parallel",
    "enable_extensible_kv_cache",
    "enable_lora",
    "kv_offloading_size",
    "logits_processors",
    "mm_device_do_normalize",
    "model_class_overrides",
    "nnodes",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "prefix_match_unit",
    "scheduler_cls",
    "spec_method",
    "spec_model",
    "speculative_config",
    "video_pruning_rate",
}


def check_supported(thinker: ThinkerSettings) -> None:
    """Raise a ConfigError that names the key, if vLLM cannot run this thinker."""
    if importlib.util.find_spec("vllm") is None:
        raise ConfigError(
            'stages.thinker.engine: vLLM is not installed. Run `pip install ".[vllm]"` in a checkout of '
            "ray-omni, or set `engine: torch`."
        )
    if thinker.quantization:
        raise ConfigError(
            "stages.thinker.quantization: only the torch engine has it. Give vLLM a quantised checkpoint, "
            "or set vllm_args.quantization."
        )
    for name in thinker.vllm_args:
        if name in _SET_BY:
            raise ConfigError(f"stages.thinker.vllm_args.{name}: set {_SET_BY[name]} instead")
        if name in _UNSUPPORTED:
            raise ConfigError(f"stages.thinker.vllm_args.{name}: not supported")
    if thinker.prefill and thinker.vllm_args.get("kv_cache_dtype", "auto") != "auto":
        raise ConfigError("stages.thinker.vllm_args.kv_cache_dtype: not supported with a prefill block")
    for key, pool in (("stages.thinker", thinker), ("stages.thinker.prefill", thinker.prefill)):
        if pool and pool.gpus == 0:
            check_cpu_worker(thinker, key)


def check_cpu_worker(thinker: ThinkerSettings, key: str) -> None:
    """The official wheel has no CPU kernels, so a CPU needs a worker class that brings its own."""
    if "worker_cls" not in thinker.vllm_args:
        raise ConfigError(f"{key}.gpus: vLLM needs a GPU. On a CPU, set `engine: torch`.")
