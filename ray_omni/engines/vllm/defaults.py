"""Where vLLM's own defaults would be slow, or would fetch and compile code at start."""

from collections.abc import Mapping
from typing import Any

from ray_omni.engines.torch.step_shapes import token_buckets
from ray_omni.loading.quantised import Scheme

#: The longest prompt step that has a graph. It holds over a minute of speech. Longer steps are bound by arithmetic.
_MOST_GRAPHED_TOKENS = 1024
#: The first cards that multiply in FP8.
_FP8_CAPABILITY = (8, 9)


def with_prefill_graphs(compilation: Mapping[str, Any], max_batch_tokens: int) -> dict[str, Any]:
    """Add graphs for a spoken turn to a `compilation_config` that names no sizes of its own.

    vLLM's own graphs stop at twice `max_num_seqs` tokens, which ten seconds of speech pass.
    """
    if any("cudagraph_capture" in key for key in compilation):
        return dict(compilation)
    sizes = sorted(token_buckets(min(max_batch_tokens, _MOST_GRAPHED_TOKENS)))
    return {**compilation, "prefill_cudagraph_capture_token_sizes": sizes}


def moe_backend(scheme: Scheme | None, capability: tuple[int, int]) -> str:
    """Kernels for the experts that come with vLLM's wheel, for weights that are quantised so, on such a card.

    Left to choose, vLLM takes FlashInfer's wherever it finds a CUDA toolkit, and those are downloaded and compiled.
    """
    if not scheme or scheme.input_type == "int8" or (scheme.input_type == "fp8" and capability >= _FP8_CAPABILITY):
        return "triton"
    # Marlin widens the weights as it reads them, and so runs on any card.
    return "marlin"
