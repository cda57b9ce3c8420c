"""Gives each deployment a version of its own, so that deploying again restarts only those that have changed."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ray.serve import Deployment
from ray.serve._private.config import DeploymentConfig

from ray_omni.models.family import Family
from ray_omni.models.readers import keys_read_by
from ray_omni.pipeline.protocol.graph import INGRESS
from ray_omni.pipeline.settings import Settings

#: Serve applies these to a running deployment.
_LIVE_KEYS = {"replicas": True, "rolling": True}
_PACKAGE = Path(__file__).parents[1]


def version_of(family: Family, reader: str) -> str:
    """A digest of the settings, the files and the code that a stage's replicas, or the ingress's, start from."""
    settings, stages = family.settings, {pool.stage.name: pool.stage.settings for pool in family.pools.values()}
    blocks = {name: own.model_dump(exclude=_LIVE_KEYS | {"prefill": _LIVE_KEYS}) for name, own in stages.items()}
    read = {name: keys for name, block in blocks.items() if (keys := keys_read_by(reader, name, block))}
    if reader == INGRESS:
        inputs = settings.model_dump(exclude={INGRESS: _LIVE_KEYS})
        inputs["has_several"] = {name: pool.settings.replicas.max > 1 for name, pool in family.pools.items()}
    else:
        inputs = settings.model_dump(include=set(Settings.model_fields))
    of_others = set(_strings(blocks)) - {settings.model, *_strings(read)}
    inputs |= {"stages": read, "revisions": {k: v for k, v in settings.revisions.items() if k not in of_others}}
    files = [_stamps(name) for name in sorted({settings.model, *_strings(read), inputs.get("turn_model") or ""})]
    digest = hashlib.sha256(json.dumps([inputs, files], sort_keys=True, default=str).encode())
    modules = [sys.modules.get(name) for name in (type(family).__module__, settings.connector.partition(":")[0])]
    sources = {*_PACKAGE.rglob("*.py"), *(Path(module.__file__) for module in modules if module and module.__file__)}
    for source in sorted(sources):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def with_version(deployment: Deployment, version: str) -> Deployment:
    """Serve has no public way to set it. Its own is random, or a digest of all of the application's `args`."""
    config = deployment._deployment_config
    fixed = _FixedVersion.model_construct(config.model_fields_set, **dict(config) | {"version": version})
    return Deployment(deployment.name, fixed, deployment._replica_config, _internal=True)


class _FixedVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _stamps(name: str) -> list[tuple[str, int, int]]:
    """If this names a file or a folder: what shows that it has been written again."""
    path = os.path.expanduser(name)
    files = sorted(Path(path).iterdir()) if os.path.isdir(path) else [Path(path)]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if os.path.isfile(file)]
