"""Checks a config against its model, before any weights are read."""

import torch

from ray_omni.engines.vllm.support import check_supported
from ray_omni.models import family_class
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import thinker_engine
from ray_omni.pipeline.control.routing import pool_names
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.settings import Settings, config_key


def check_settings(settings: Settings) -> None:
    """Refuse what this model or its engine would ignore or could not do. Reads only config.json."""
    given = settings.stages.model_dump(exclude_defaults=True)
    for key in family_class(Checkpoint(settings.model)).unused_keys:
        stage, _, name = key.partition(".")
        if stage in given and (name in given[stage] or (not name and given[stage])):
            raise ConfigError(f"stages.{key}: this model has no such setting")
    thinker = settings.stages.thinker
    halves = [pool for pool in (thinker, thinker.prefill) if pool]
    engines = {
        thinker_engine(settings, torch.cuda.is_available() if pool.gpus is None else pool.gpus > 0) for pool in halves
    }
    if len(engines) > 1:
        raise ConfigError("stages.thinker.engine: set it, since only one of the thinker's two pools has a GPU")
    if "vllm" in engines:
        check_supported(thinker)
    elif thinker.vllm_args:
        raise ConfigError("stages.thinker.vllm_args: the thinker runs on the torch engine")
    elif thinker.quantization and any(pool.gpus for pool in halves):
        raise ConfigError("stages.thinker.quantization: only for a thinker on the CPU, with `gpus: 0`")
    for name in pool_names(list(type(settings.stages).model_fields), settings):
        if (settings.pool(name).gpus or 0) > 1 and not (name.startswith("thinker") and "vllm" in engines):
            raise ConfigError(f"{config_key(name)}.gpus: more than one needs the vllm engine, which runs only thinkers")
