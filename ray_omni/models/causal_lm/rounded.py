"""Quantises a chat model once, and keeps the result on disk. A later start reads no float matrix but the embeddings."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM

from ray_omni.common.atomic import writing_whole
from ray_omni.common.cache import cache_path
from ray_omni.kernels import rounding
from ray_omni.loading.checkpoint import Checkpoint, without_weights
from ray_omni.models.causal_lm import calibration

logger = logging.getLogger("ray_omni")


def load_rounded(checkpoint: Checkpoint, config: Any, quantization: str, load_floats: Callable[[], Any]) -> Any:
    """transformers' model, with rounded weights in place of its matrices. Only the kernels can run it."""
    path = _cache_file(checkpoint, quantization)
    stamp = _stamp(checkpoint)
    if stamp and (model := _read(path, stamp, config)):
        return model
    logger.info("Quantising %s to %s, which later starts need not do.", checkpoint.name, quantization)
    model = load_floats()
    importance = calibration.measure_importance(model, checkpoint) if quantization == "int4" else {}
    _round(model, quantization, importance)
    if stamp:
        _write(path, stamp, model)
    return model


def _round(model: Any, quantization: str, importance: dict[nn.Module, torch.Tensor]) -> None:
    """Routers stay as they are, and the head takes int8, as in `text_head`."""
    for module in model.modules():
        own_quantization = "int8" if module is model.get_output_embeddings() else quantization
        for name, weight in list(module.named_parameters(recurse=False)):
            is_matrix = isinstance(module, nn.Linear) and name == "weight"
            is_stack_of_experts = weight.ndim == 3
            if is_matrix or is_stack_of_experts:
                _assign(module, name, rounding.round_weights(weight, own_quantization, importance.get(module)))


def _assign(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))


def _cache_file(checkpoint: Checkpoint, quantization: str) -> Path:
    """A model has one file for each quantization, which a change of its weights replaces."""
    source = Path(checkpoint.name).resolve() if checkpoint.is_folder else Path(checkpoint.name)
    digest = hashlib.blake2b(bytes(source), digest_size=6).hexdigest()
    return cache_path("weights", f"{source.name}-{digest}-{quantization}.safetensors")


def _stamp(checkpoint: Checkpoint) -> str | None:
    """A digest of all that the rounded weights follow from. It is None if the weights are not safetensors."""
    weight_files = checkpoint.weight_files()
    if not weight_files:
        return None
    digest = hashlib.blake2b(checkpoint.path("config.json").read_bytes())
    for code in (__file__, rounding.__file__, calibration.__file__):
        digest.update(Path(code).read_bytes())
    for file in weight_files:
        status = file.stat()
        digest.update(repr((file.resolve(), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _read(path: Path, stamp: str, config: Any) -> Any | None:
    """None if the file is missing, out of date or cut short."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            if file.metadata() != {"stamp": stamp}:
                return None
            model = without_weights(lambda: AutoModelForCausalLM.from_config(config, trust_remote_code=False))
            for name, _ in list(model.named_parameters(remove_duplicate=False)):
                owner, _, leaf = name.rpartition(".")
                _assign(model.get_submodule(owner), leaf, file.get_tensor(name))
            return model
    except (OSError, SafetensorError):
        return None


def _write(path: Path, stamp: str, model: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_whole(path) as draft:
            save_file(dict(model.named_parameters()), draft.name, {"stamp": stamp})
    except (OSError, SafetensorError) as error:
        logger.warning("The quantised weights could not be kept, so the next start makes them again: %s", error)
