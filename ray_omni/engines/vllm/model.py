"""A subclass of whichever class vLLM runs the checkpoint with. It is made inside each of vLLM's workers."""

import dataclasses
import functools
import logging
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
from vllm.model_executor.models.interfaces import get_eagle_decoder

from ray_omni.common.errors import ConfigError
from ray_omni.engines.encoder_check import check_encoders
from ray_omni.engines.prompt import MediaItem
from ray_omni.engines.vllm import media
from ray_omni.engines.vllm.rotary import StepRotations

#: The key of `EngineSpec.capture_layer` in vLLM's `additional_config`.
CAPTURE_LAYER = "ray_omni_capture_layer"
#: The key there that says whether prompts may have media, and so packed positions.
TAKES_MEDIA = "ray_omni_takes_media"
_PREFIX = "Capturing."

logger = logging.getLogger(__name__)


def subclass_path(stock: type) -> str:
    """A name by which any process can import the subclass of `stock`."""
    return f"{__name__}:{_PREFIX}{stock.__module__}.{stock.__name__}"


def __getattr__(name: str) -> type:
    if not name.startswith(_PREFIX):
        raise AttributeError(name)
    return subclass(pkgutil.resolve_name(name.removeprefix(_PREFIX)))


@functools.cache
def subclass(stock: Any) -> type:
    class Capturing(stock):
        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            self.capture_layer = vllm_config.additional_config[CAPTURE_LAYER]
            self.width = vllm_config.model_config.get_hidden_size()
            max_tokens = vllm_config.scheduler_config.max_num_batched_tokens
            self.rotations = None
            if vllm_config.additional_config[TAKES_MEDIA]:
                (rotary,) = (module for module in self.modules() if isinstance(module, MRotaryEmbedding))
                self.rotations = StepRotations(rotary, max_tokens)
            #: The last batch's hidden states. A CUDA graph runs no Python, but does replay a copy to a fixed address.
            self.captured = torch.zeros(max_tokens, self.width)
            #: While this is a list, passes run eagerly and append their hidden states to it.
            self.recorded: list[torch.Tensor] | None = None
            if self.capture_layer not in (None, -1):
                self.set_aux_hidden_state_layers((self.capture_layer,))

        def forward(self, input_ids: torch.Tensor | None, positions: torch.Tensor, **inputs: Any) -> Any:
            if self.rotations:
                positions = self.rotations.fill(positions)
            run = functools.partial(super().forward, input_ids, positions, **inputs)
            result = run() if self.recorded is None else _run_eagerly(self, run)
            if isinstance(result, tuple):  # An inner layer's hidden states were asked for too.
                last, (hidden_states,) = result
            else:
                last = result
                hidden_states = result
            if self.capture_layer is not None:
                self.captured[: len(hidden_states)] = hidden_states
            return last

        def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list) -> Any:
            return media.rotary_positions(len(input_tokens), mm_features)

        def embed_multimodal(self, **batch: Any) -> Any:
            if media.VALUES not in batch:  # These are vLLM's own inputs, for measuring memory.
                return super().embed_multimodal(**batch)
            embeddings = []
            for item in media.unbatch(batch):
                try:
                    embeddings.append(media.embed(super().embed_multimodal, item, self.captured.device))
                except Exception:
                    # Raising would end every request. NaNs end only the one that they reach.
                    logger.exception("A media item could not be encoded")
                    embeddings.append(self.captured.new_full((media.length(item), self.width), torch.nan))
            return embeddings

        def encode_sample(self, item: MediaItem) -> torch.Tensor:
            return media.encode_slice(super().embed_multimodal, item, self.captured.device)

    Capturing.__name__ = stock.__name__  # vLLM tells some models apart by their names.
    return Capturing


@torch.inference_mode()
def encoder_fault(worker: Any, samples: Sequence[MediaItem]) -> str | None:
    """Run the encoders in a worker. The fault is returned, since vLLM would hide an error's type and message."""
    try:
        check_encoders(samples, worker.get_model().encode_sample)
    except ConfigError as error:
        return str(error)
    return None


def _run_eagerly(model: Any, run: Callable[[], Any]) -> Any:
    """Run with no compiled code or graph, and record the hidden states by a hook of its own."""

    def before_layer(_: Any, inputs: tuple) -> None:
        _positions, hidden, residual = inputs
        model.recorded.append((hidden.clone() if residual is None else hidden + residual).cpu())

    def after_norm(_: Any, inputs: tuple, outputs: tuple) -> None:
        model.recorded.append(outputs[0].clone().cpu())

    decoder = get_eagle_decoder(model)
    context = dataclasses.replace(get_forward_context(), skip_compiled=True, cudagraph_runtime_mode=CUDAGraphMode.NONE)
    if model.capture_layer == -1:
        hook = decoder.norm.register_forward_hook(after_norm)
    else:
        hook = decoder.layers[model.capture_layer].register_forward_pre_hook(before_layer)
    with hook, override_forward_context(context):
        return run()
