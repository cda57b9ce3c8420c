"""The `ray-omni` command."""

import argparse
import base64
import json
import os
import sys
import warnings
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx
import yaml

from ray_omni.environment import stay_local
from ray_omni.pipeline.errors import ConfigError, OmniError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PCM_RATE = 24_000


class _Failure(Exception):
    pass


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except httpx.TransportError as error:
        sys.exit(f"ray-omni: no answer from {options.url} ({error}). Is the service running?")
    except (ConfigError, OmniError, _Failure, OSError, httpx.InvalidURL) as error:
        sys.exit(f"ray-omni: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ray-omni", description="Serve omni models on Ray, and talk to them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(run=run)
        if name in ("serve", "verify"):
            source = f"a hub id, a folder or a Serve config file (default: {DEFAULT_MODEL})"
            own.add_argument("model", nargs="?", help=source)
            own.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="config keys, such as dtype=bfloat16")
        else:
            own.add_argument("--url", default="http://127.0.0.1:8000", help="the service (default: %(default)s)")
        return own

    serve = command("serve", _serve, "Run the service on this machine.")
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--metrics-port", type=int, help="where Prometheus can scrape")

    verify = command("verify", _verify, "Run a few prompts here and in transformers, and report where they differ.")
    verify.add_argument("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")

    chat = command("chat", _chat, "Ask a question, print the answer and save its speech.")
    chat.add_argument("question", nargs="?", default="")
    for kind in ("audio", "image", "video"):
        chat.add_argument(f"--{kind}", type=Path, action="append", default=[], metavar="FILE")
    chat.add_argument("--out", type=Path, metavar="FILE.wav", help="ask for speech too, and write it here")
    chat.add_argument("--voice")
    chat.add_argument("--max-tokens", type=int, default=256)
    chat.add_argument("--seed", type=int)

    command("status", _status, "Show each stage's replicas.")

    bench = command("bench", _bench, "Measure any server that has the chat route.")
    bench.add_argument("--requests", type=_positive, default=16)
    bench.add_argument("--concurrency", type=_positive, default=4)
    bench.add_argument("--tokens", type=_positive, default=64, help="the length of each answer")
    bench.add_argument("--frames", type=_positive, help="the length of its speech, for Qwen talkers")
    bench.add_argument("--text-only", action="store_true")
    bench.add_argument("--model", help="for servers that need it named")
    return parser


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def serve_args(model: str | None, settings: Sequence[str]) -> dict[str, Any]:
    if model and "=" in model and not Path(model).exists():
        settings, model = [model, *settings], None
    args: dict[str, Any] = {"model": model or DEFAULT_MODEL}
    try:
        if model and model.lower().endswith((".yaml", ".yml")):
            match yaml.safe_load(Path(model).read_bytes()):
                case {"applications": [{"args": dict(args)}]}:
                    pass
                case _:
                    raise ConfigError(f"{model}: expected a Serve config file with one application and its args")
        for setting in settings:
            key, equals, value = setting.partition("=")
            if not equals:
                raise ConfigError(f"{setting}: expected KEY=VALUE")
            args[key] = yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise ConfigError(f"not valid YAML: {error}") from None
    return args


def _local_args(options: argparse.Namespace) -> dict[str, Any]:
    """The config for a run on this machine, which from here on contacts nothing but the model hub."""
    args = serve_args(options.model, options.settings)
    if isinstance(args.get("model"), str):
        args["model"] = os.path.expanduser(args["model"])  # Before the home folder changes.
    stay_local()
    return args


def _serve(options: argparse.Namespace) -> None:
    args = _local_args(options)
    from ray_omni.launcher import serve_until_stopped

    serve_until_stopped(args, options.host, options.port, options.metrics_port)


def _verify(options: argparse.Namespace) -> None:
    args = _local_args(options)
    from ray_omni.verify import verify

    # What transformers says of how it is called is nothing that a user can act on.
    warnings.filterwarnings("ignore", module="transformers")
    differing = 0
    for found in verify(args, options.device):
        print(f"{found.prompt:<7}{found.part:<11}{'ok' if found.agrees else 'DIFFERS':<9}{found.detail}", flush=True)
        differing += not found.agrees
    if differing:
        raise _Failure(f"{differing} of these differ from transformers")
    print("All agree with transformers.")


def _headers() -> dict[str, str]:
    key = os.environ.get("RAY_OMNI_API_KEY", "").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def _check(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        response.read()
        try:
            message = response.json()["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = response.reason_phrase
        raise _Failure(f"{response.status_code}: {message}")
    return response


def _chat(options: argparse.Namespace) -> None:
    parts: list[dict[str, Any]] = []
    for kind in ("audio", "image", "video"):
        for path in getattr(options, kind):
            url = "data:application/octet-stream;base64," + base64.b64encode(path.read_bytes()).decode()
            parts.append({"type": f"{kind}_url", f"{kind}_url": {"url": url}})
    if options.question:
        parts.append({"type": "text", "text": options.question})
    if not parts:
        raise _Failure("give a question, or a file with --audio, --image or --video")
    if options.out and options.out.suffix.lower() != ".wav":
        raise _Failure("--out: the speech is written as WAV, so name a .wav file")
    body = {"messages": [{"role": "user", "content": parts}], "stream": True, "modalities": ["text"]}
    body |= {"max_tokens": options.max_tokens, "seed": options.seed}
    if options.out:
        body |= {"modalities": ["text", "audio"], "audio": {"format": "pcm16", "voice": options.voice or "alloy"}}
    sound, finished = bytearray(), False
    route = f"{_root(options.url)}/v1/chat/completions"
    with httpx.stream(
        "POST", route, json=body, headers=_headers(), timeout=httpx.Timeout(None, connect=10)
    ) as response:
        for line in _check(response).iter_lines():
            event = json.loads(line[5:]) if line.startswith("data: {") else {}
            if "error" in event:
                raise _Failure(event["error"]["message"])
            for choice in event.get("choices", ()):
                print(choice["delta"].get("content") or "", end="", flush=True)
                sound += base64.b64decode((choice["delta"].get("audio") or {}).get("data") or "")
                finished = finished or bool(choice.get("finish_reason"))
    print()
    if not finished:
        raise _Failure("the connection closed before the answer ended")
    if options.out:
        with options.out.open("wb") as file, wave.open(file, "wb") as out:
            out.setparams((1, 2, _PCM_RATE, 0, "NONE", ""))
            out.writeframes(sound)


def _status(options: argparse.Namespace) -> None:
    status = _check(httpx.get(f"{_root(options.url)}/v1/status", headers=_headers(), timeout=30)).json()
    rows = [["STAGE", "PID", "NODE", "DEVICE", "IN FLIGHT", "RUNNABLE", "KV BLOCKS"]]
    for name, stage in status["stages"].items():
        for r in stage["replicas"]:
            blocks = f"{r['kv_blocks_used']}/{r['kv_blocks_total']}" if "kv_blocks_total" in r else "-"
            rows.append(
                [name, *map(str, (r["pid"], r["node"][:8], r["device"], r["in_flight"], r["runnable"])), blocks]
            )
        if not stage["replicas"]:
            rows.append([name, "down", *"-----"])
    print(status["model"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for name, stage in status["stages"].items():
        for r in stage["replicas"]:
            for what, why in r.get("fallbacks", {}).items():
                print(f"{name} {r['pid']} runs without the {what}: {why!r}")


def _bench(options: argparse.Namespace) -> None:
    from ray_omni import load

    bodies = [
        load.chat_body(load.question(n), options.tokens, not options.text_only, options.frames, options.model)
        for n in range(options.requests)
    ]
    try:
        run = load.run(_root(options.url), bodies, options.concurrency, _headers())
    except load.LoadError as error:
        raise _Failure(str(error)) from None
    print(json.dumps(run.summary(), indent=2))
