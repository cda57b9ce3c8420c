"""Gives each deployment a version of its own, so that deploying again restarts only those that have changed."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ray_omni.engines.settings import UNSHARED_KEYS
from ray_omni.parts.family import Family
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.pipeline.protocol.graph import INGRESS
from ray_omni.pipeline.settings import ReadBy, Settings

#: Serve applies these keys to a running deployment, so they are no part of its version.
_LIVE_KEYS = {"replicas": True, "rolling": True}
_PACKAGE = Path(__file__).parents[1]


def version_of(family: Family, reader: str) -> str:
    """A digest of the settings, the files and the code that `reader` starts from. It is a stage, or the ingress."""
    inputs = _inputs_of(family, reader)
    files = [_file_stamps(name) for name in sorted(set(_strings(inputs)))]
    digest = hashlib.sha256(json.dumps([inputs, files], sort_keys=True, default=str).encode())
    for source in sorted(_source_files(family)):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _inputs_of(family: Family, reader: str) -> dict[str, Any]:
    """The part of the config that `reader` depends on."""
    settings = family.settings
    if reader == INGRESS:
        inputs = settings.model_dump(exclude={INGRESS: _LIVE_KEYS})
        # The ingress watches a pool only if it may have several replicas.
        inputs["has_several"] = {name: pool.settings.replicas.max > 1 for name, pool in family.pools.items()}
    else:
        inputs = settings.model_dump(include=set(Settings.model_fields))

    inputs["stages"] = {}
    for pool in family.pools.values():
        if keys := _keys_read_by(reader, pool.stage):
            inputs["stages"][pool.stage.name] = keys

    if reader == INGRESS:
        inputs["stages"] |= {name: settings.stages[name] for part in family.parts for name in part.ingress_blocks}

    # The ingress reads every part's model, and a stage reads that of its own part.
    inputs["models"] = []
    for part in family.parts:
        stage_names = [stage.name for stage in part.stages()]
        if reader in (INGRESS, *stage_names) or part.config.model == settings.model:
            inputs["models"].append(part.config.model)
        else:
            inputs["revisions"].pop(part.config.model, None)
    return inputs


def _keys_read_by(reader: str, stage: StageSpec) -> dict[str, Any]:
    block = stage.settings.model_dump(exclude=_LIVE_KEYS | {"prefill": _LIVE_KEYS})
    if reader == stage.name:
        return block
    fields = type(stage.settings).model_fields
    read = {}
    for key, value in block.items():
        mark = next((item for item in fields[key].metadata if isinstance(item, ReadBy)), None)
        is_read = reader in mark.readers if mark else key not in UNSHARED_KEYS
        if is_read:
            read[key] = value
    return read


def _source_files(family: Family) -> set[Path]:
    """This package's files, and those of any family, part or connector from outside it."""
    names = [type(owner).__module__ for owner in (family, *family.parts)]
    names.append(family.settings.connector.partition(":")[0])
    modules = [sys.modules.get(name) for name in names]
    return {*_PACKAGE.rglob("*.py"), *(Path(module.__file__) for module in modules if module and module.__file__)}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def _file_stamps(name: str) -> list[tuple[str, int, int]]:
    """If `name` is a file or a folder, the sizes and times that show whether it has been written again."""
    path = os.path.expanduser(name)
    files = sorted(Path(path).iterdir()) if os.path.isdir(path) else [Path(path)]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if os.path.isfile(file)]
