"""What programs can rely on, described through public means alone, so that this file also runs on a release.

`python -m tests.support.surface > tests/data/surface.json` records it.
"""

import asyncio
import contextlib
import inspect
import io
import json
import re
import tempfile
from importlib import import_module
from pathlib import Path

import ray_omni
from ray_omni import cli
from ray_omni.api import create_app
from ray_omni.config import parse_config
from ray_omni.local import open_pipeline
from tests.api.harness import Scripted
from tests.support.checkpoints import write_qwen3, write_qwen25
from tests.support.samples import greedy

ROOT = Path(__file__).parents[2]
_NAMES = {
    "ray_omni": [name for name in ray_omni.__all__ if name != "Event"],
    "ray_omni.app": ["build"],
    "ray_omni.client": ["Client"],
    "ray_omni.local": ["open_pipeline"],
    "ray_omni.pipeline.connector": ["Connector", "InlineConnector", "Parcel"],
    "ray_omni.cluster.object_store": ["ObjectStoreConnector"],
}
_PIPELINE_METHODS = ("generate", "stream", "transcribe", "status")


def _parameters(name, function):
    """A parameter's place counts only if it can be given by position."""
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "*" if parameter.kind is parameter.KEYWORD_ONLY else place
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({where}: {parameter.name}{re.sub(r'[(].+', '(...)', default)})"


def _members(name, value):
    if not inspect.isclass(value):
        yield from _parameters(name, value)
        return
    if inspect.isfunction(value.__init__) and name != "ray_omni.pipeline.connector.Connector":
        yield from _parameters(name, value.__init__)
    for member, inner in inspect.getmembers(value):
        if inspect.isfunction(inner) and not member.startswith("_"):
            yield from _parameters(f"{name}.{member}", inner)
        elif isinstance(inner, property):
            yield f"{name}.{member}"
    if issubclass(value, ray_omni.OmniError):
        yield f"{name}: {value.status} {value.code}"


def python():
    for module, names in _NAMES.items():
        for name in names:
            yield from _members(f"{module}.{name}", getattr(import_module(module), name))
    ingress = import_module("ray_omni.app").Ingress
    for method in _PIPELINE_METHODS:
        yield from _parameters(f"handle.{method}", getattr(ingress, method))


def flags():
    for command in ("serve", "verify", "chat", "status", "bench"):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            cli.main([command, "--help"])
        yield from (f"{command} {flag}" for flag in re.findall(r"(?m)^  (--[\w-]+)", text.getvalue()))


def routes():
    app = create_app(Scripted(), parse_config({"model": "scripted"}))
    included = (getattr(route, "original_router", None) for route in app.routes)
    for route in [*app.routes, *(route for router in included if router for route in router.routes)]:
        if hasattr(route, "path"):
            yield from (f"{method} {route.path}" for method in getattr(route, "methods", ["WS"]))


def metrics():
    """test_metrics.py holds the dashboard to what Ray really exports."""
    return re.findall(r"ray_omni_\w+", (ROOT / "k8s/dashboard.json").read_text())


def _keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _keys(inner, f"{path}.{key}")


async def reports(qwen3, qwen25):
    """The keys of timings and of the status, once every kind of pool has worked."""
    found, split = [], {"thinker": {"prefill": {}}, "talker": {"prefill": {}}}
    for model, stages in (qwen3, {"talker": {"first_audio": True}}), (qwen25, split):
        async with open_pipeline({"model": str(model), "stages": stages}) as pipeline:
            found += _keys((await pipeline.generate(greedy("image", 6, 40))).timings, "timings")
            found += _keys(await pipeline.status(), "status")
            found += [line for m in _PIPELINE_METHODS for line in _parameters(f"pipeline.{m}", getattr(pipeline, m))]
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run = asyncio.run(reports(write_qwen3(Path(folder, "3")), write_qwen25(Path(folder, "25"))))
    parts = {"python": python(), "flags": flags(), "routes": routes(), "metrics": metrics(), "reports": run}
    print(json.dumps({name: sorted(set(lines)) for name, lines in parts.items()}, indent=1))
