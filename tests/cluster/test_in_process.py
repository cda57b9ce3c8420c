"""`ray-omni serve --in-process`: the same service with no Ray."""

import asyncio
import base64
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from ray_omni.cli import in_process, main
from ray_omni.cli.options import CommandError
from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from tests.api.raw_call import raw_call
from tests.support.cluster import ROOT, wait_until
from tests.support.ports import free_port
from tests.support.rig import Rig, family_of


def check_keys(model, **keys):
    config = parse_config({"model": str(model), **keys})
    in_process.refuse_cluster_keys(family_of(model).recipe()(config), config)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("stages.talker.replicas", 2),
        ("stages.vocoder.replicas", {"max": 3}),
        ("stages.thinker.gpus", 0.5),
        ("stages.thinker.prefill.resources", {"big": 1}),
        ("stages.talker.accelerator_type", "L4"),
        ("ingress.replicas", 2),
        ("ingress.lame_duck_s", 5),
        ("connector", "mine:Connector"),
    ],
)
def test_a_key_that_needs_a_cluster_is_refused_by_name(qwen3, key, value):
    with pytest.raises(ConfigError, match=f"^{key}: it needs Ray"):
        check_keys(qwen3, **{key: value})


def test_a_key_that_asks_for_no_more_than_one_process_has_is_taken(qwen3):
    check_keys(qwen3, **{"stages.talker.replicas": 1, "stages.thinker.gpus": 0, "stages.vocoder.threads": 2})


def test_it_has_no_metrics_port(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--in-process", "--metrics-port", "9000"])
    assert "not allowed with" in capsys.readouterr().err


async def test_a_broken_stage_stops_the_server(qwen3):
    rig = Rig(qwen3)
    rig.workers["talker"].fault = RuntimeError()
    with pytest.raises(CommandError, match="the talker is broken"):
        await in_process._watch(rig, parse_config({"model": str(qwen3)}), asyncio.Event())


@pytest.fixture
def server(launcher, tmp_path):
    port, log = free_port(), tmp_path / "log"
    command = [Path(sys.executable).with_name("ray-omni"), "serve", ROOT / "deployments/cpu.yaml", "--in-process"]
    with (
        log.open("w") as file,
        subprocess.Popen([*command, "--port", str(port)], stderr=file, env=launcher.environment) as process,
    ):
        try:
            wait_until(lambda: "Ready at" in log.read_text() or process.poll() is not None, 500)
            assert process.poll() is None, log.read_text()
            process.url, process.log = f"http://127.0.0.1:{port}", log
            yield process
        finally:
            process.kill()


@pytest.mark.slow
async def test_it_hears_answers_speaks_and_drains_with_no_ray(server, capsys):
    main(["status", "--url", server.url])
    assert capsys.readouterr().out.count(" cpu ") == 4
    assert "its requests are lost" in server.log.read_text()
    assert not [part.path for part in psutil.Process(server.pid).memory_maps() if "_raylet" in part.path]
    async with httpx.AsyncClient(base_url=server.url, timeout=120) as http:
        assert "<html" in (await http.get("/")).text
        speech = {"input": "Why do people like to walk in the forest?", "response_format": "wav", "seed": 1}
        question = base64.b64encode((await http.post("/v1/audio/speech", json=speech)).content).decode()
        message = {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": question}}]}
        body = {"messages": [message], "modalities": ["text", "audio"], "temperature": 0, "max_tokens": 40}
        audio = (await http.post("/v1/chat/completions", json=body)).json()["choices"][0]["message"]["audio"]
        assert "forest" in audio["transcript"] and len(audio["data"]) > 100_000

        async with raw_call(server.url) as call:
            await call.type("Hello.")
            assert (await call.answer())["status"] == "completed"

        long_answer = body | {"stream": True, "max_tokens": 120, "ignore_eos": True}
        async with http.stream("POST", "/v1/chat/completions", json=long_answer) as reply:
            server.send_signal(signal.SIGINT)
            assert (await reply.aread()).endswith(b"data: [DONE]\n\n") and '"error"' not in reply.text
    assert server.wait(60) == 0 and "Traceback" not in server.log.read_text()
