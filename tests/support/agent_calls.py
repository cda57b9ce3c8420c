"""Has a voice agent library, in a process of its own, hold calls with a server."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import httpx

from tests.support.packages import installed

TURNS = {"time": "What time is it?", "week": "How many days are in a week?", "france": "What is the capital of France?"}
SMALL_TALK = {"hello": "Hello, good morning.", "thanks": "Great, thank you so much."}
LIBRARIES = ["pipecat", "livekit", "openai_agents"]
_SCRIPTS = Path(__file__).parents[1] / "clients/calls"


@cache
def clip(url, text, rate, read_code=False):
    speech = {"input": text, "response_format": "pcm", "sample_rate": rate, "seed": 0, "read_code": read_code}
    return httpx.post(f"{url}/audio/speech", json=speech, timeout=120).raise_for_status().content


def hold_calls(library, url, folder, mode="forced"):
    for name, text in (TURNS | SMALL_TALK).items():
        for rate in 16_000, 24_000:
            (folder / f"{name}-{rate}.pcm").write_bytes(clip(url, text, rate))
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "PYTHONPATH": str(installed("agents")),
        "OPENAI_BASE_URL": url,
        "OPENAI_API_KEY": "unused",
        # Each of these would otherwise reach its maker.
        "LIVEKIT_INFERENCE_URL": url,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "OTEL_SDK_DISABLED": "true",
        "ORT_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }
    # With -S it sees none of the project's packages.
    command = [sys.executable, "-S", _SCRIPTS / f"with_{library}.py", folder, mode]
    subprocess.run(command, env=environment, check=True, timeout=500)
    return json.loads((folder / "report.json").read_text())
