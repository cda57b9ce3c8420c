"""`ray-omni verify` runs a few requests through the pipeline, and then forces a reference along the same choices."""

import asyncio
import gc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from ray_omni.local import find_device
from ray_omni.models.registry import open_family
from ray_omni.verify.comparison import Finding, compare
from ray_omni.verify.recording import run_pipeline

__all__ = ["Finding", "verify"]


def verify(args: Mapping[str, Any], device_name: str | None = None) -> Iterator[Finding]:
    """The pipeline and the reference are loaded one after the other, so the device needs room for only one."""
    transformers.logging.set_verbosity_error()
    config = parse_config(args)
    device = find_device(device_name)
    family = open_family(config)
    verifications = family.verifications()
    if not verifications:
        raise ConfigError(f"model: {config.model} has no reference to compare with")
    family.check()
    dtype = family.dtype_on(device)

    for verification in verifications:
        requests = verification.requests()
        recordings, fallbacks = asyncio.run(run_pipeline(family, device, list(requests.values())))
        _free_memory(device)
        for pool, failed in fallbacks.items():
            for name, cause in failed.items():
                yield Finding("start", pool, False, f"it runs without the {name}: {cause}")
        cases = [(recording.request, recording.reply) for recording in recordings]
        references = verification.follow(cases, device, dtype)
        for name, recording, reference in zip(requests, recordings, references, strict=True):
            yield from compare(name, recording, reference, dtype, verification.has_exact_weights)


def _free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
