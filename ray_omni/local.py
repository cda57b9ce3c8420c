"""The whole pipeline in this process, without Ray: for scripts and tests."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import torch

from ray_omni.common.errors import ConfigError
from ray_omni.config import Config, parse_config
from ray_omni.models.registry import open_family
from ray_omni.pipeline.local import LocalPipeline
from ray_omni.pipeline.settings import Settings


@asynccontextmanager
async def open_pipeline(
    settings: Settings | Mapping[str, Any] | str, device: str = "cpu", threads: int = 1
) -> AsyncIterator[LocalPipeline]:
    """Load one replica of each stage, given config keys or just a model, and run each on a thread.

    `threads` is for the stages that run on onnxruntime. The others use as many as torch does.
    """
    if not isinstance(settings, Settings):
        settings = parse_config({"model": settings} if isinstance(settings, str) else settings)
    family = await asyncio.to_thread(open_family, settings)
    family.check()
    frontend = await asyncio.to_thread(family.frontend)
    if isinstance(settings, Config):
        frontend.info = settings.named(frontend.info)
    stages = [await asyncio.to_thread(family.build_stage, pool, torch.device(device), threads) for pool in family.pools]
    pipeline = LocalPipeline(frontend, settings.flow, stages, str(device))
    pipeline.start()
    try:
        yield pipeline
    finally:
        pipeline.stop()


def find_device(name: str | None) -> torch.device:
    """The device that a command's `--device` names, or else the accelerator, or else the CPU."""
    try:
        return torch.empty(1, device=name or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError, ImportError):
        raise ConfigError(f"--device: torch cannot use {name} here") from None
