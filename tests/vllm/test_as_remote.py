"""A real `vllm serve` on loopback, with a trained model, as a remote thinker."""

import json
import os
import subprocess
import sys
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import jsonschema
import pytest

from ray_omni import BadRequest, Message, OmniError, Request, Sampling, TextDelta, Tool
from ray_omni.engines.vllm.engine import _CPU_ENVIRONMENT
from tests.support.answers import SCHEMAS
from tests.support.cluster import ROOT, wait_until
from tests.support.hearing import CPU_DEFAULT
from tests.support.ports import free_port
from tests.support.rig import Rig, family_of
from tests.support.vllm_cpu_engines import thinker

pytestmark = [pytest.mark.slow, pytest.mark.extended]

KEY = "a-test-key"
QUESTION = Request([Message("user", "What is the capital of France?")], thinker=Sampling(temperature=0, max_tokens=60))


@pytest.fixture(scope="module")
def endpoint(forks, tmp_path_factory):
    family_of(CPU_DEFAULT).download()
    port, log = free_port(), tmp_path_factory.mktemp("vllm") / "log"
    command = [Path(sys.executable).with_name("vllm"), "serve", CPU_DEFAULT, "--host=127.0.0.1", f"--port={port}"]
    command += ["--api-key", KEY, "--dtype=float32", "--max-model-len=512", "--enforce-eager", "--max-num-seqs=4"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    # It warms up with its largest batch.
    command.append("--max-num-batched-tokens=64")
    for name, value in thinker()["vllm_args"].items():
        command.append(f"--{name.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}")
    path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    environment = os.environ | _CPU_ENVIRONMENT | forks | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
    # On a CPU, vLLM would otherwise start one more process for the model.
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert server.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as server:
        try:
            wait_until(is_ready, 400)
            yield url
        finally:
            server.terminate()


def rig_for(url, voice=None):
    parts = {"listener": {"model": None}, "talker": {"model": voice}}
    return Rig(CPU_DEFAULT, stages={"thinker": {"base_url": f"{url}/v1"}, **parts})


def running(url):
    lines = httpx.get(f"{url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:num_requests_running"))


async def test_text_schemas_calls_usage_and_errors_pass_through(endpoint, toy_models, monkeypatch):
    with pytest.raises(OmniError, match="refused this server's key"):
        await rig_for(endpoint).one(QUESTION)
    monkeypatch.setenv("RAY_OMNI_THINKER_API_KEY", KEY)
    rig = rig_for(endpoint, toy_models["buzzer"])

    reply = await rig.one(replace(QUESTION, speak=True, logprobs=2))
    assert "Paris" in reply.text and reply.audio and reply.finish_reason == "stop"
    assert reply.prompt_tokens > 20 and reply.completion_tokens == len(reply.logprobs) > 3

    jsonschema.validate(json.loads((await rig.one(replace(QUESTION, schema=SCHEMAS[1]))).text), SCHEMAS[1])
    tool = Tool("check", parameters=SCHEMAS[1], strict=True)
    asked = await rig.one(replace(QUESTION, tools=[tool], tool_choice=tool))
    jsonschema.validate(json.loads(asked.tool_calls[0].arguments), tool.parameters)

    with pytest.raises(BadRequest) as refusal:
        await rig.one(replace(QUESTION, messages=[Message("user", "why " * 600)]))
    assert refusal.value.code == "context_length_exceeded"

    async with aclosing(rig.stream(replace(QUESTION, thinker=Sampling(max_tokens=400, ignore_eos=True)))) as events:
        async for event in events:
            if isinstance(event, TextDelta):
                break
    await rig.idle()
    wait_until(lambda: not running(endpoint), 5)
