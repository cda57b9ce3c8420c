"""`ray-omni serve` with the CPU default and its trained weights, as a user runs it."""

import base64
import os
import re
import signal
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil
import pytest

from tests.api.raw_call import raw_call
from tests.support.cluster import wait_until
from tests.support.hearing import CPU_DEFAULT, hear, word_error_rate

pytestmark = pytest.mark.slow


@pytest.fixture
def server(launcher):
    return launcher.running()


def converse(server, content, on_audio=lambda: None, **options):
    """The text, the samples, and the kind of each chunk in order."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    text, sound, kinds = "", b"", []
    for chunk in client.chat.completions.create(
        model=CPU_DEFAULT,
        messages=[{"role": "user", "content": content}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        stream=True,
        **options,
    ):
        delta = chunk.choices[0].delta.to_dict()
        if delta.get("content"):
            text += delta["content"]
            kinds.append("text")
        if data := delta.get("audio", {}).get("data"):
            sound += base64.b64decode(data)
            kinds.append("audio")
            on_audio()
    return text, np.frombuffer(sound, "<i2") / 32767, kinds


def stage_processes(server):
    stages = httpx.get(f"{server.url}/v1/status", timeout=60).json()["stages"]
    return {pool: psutil.Process(stage["replicas"][0]["pid"]) for pool, stage in stages.items()}


def test_its_start_prints_a_line_for_each_stage_and_none_of_rays(server):
    start = server.log.read_text().partition("Ready at")[0]
    assert sorted(re.findall(r"The (\w+) is ready on cpu", start)) == sorted(stage_processes(server))
    assert not re.search(r"pid=|Serve|Warning|ERROR|^(INFO|WARNING) ", start, re.MULTILINE), start


def test_its_stages_have_the_users_home_and_priority(server, launcher):
    home = launcher.environment["HOME"]
    for process in stage_processes(server).values():
        # A replica's title overwrites its own environment, which it has from the raylet.
        assert (process.parent().environ()["HOME"], process.nice()) == (home, os.nice(0))
    assert Path(home, ".ray/auth_token").exists()


def test_a_spoken_question_gets_streamed_text_and_speech(server):
    speech = {
        "input": "Why do people like to walk in the forest?",
        "voice": "en_US-john-medium",
        "response_format": "wav",
        "seed": 1,
    }
    question = httpx.post(f"{server.url}/v1/audio/speech", json=speech, timeout=120).raise_for_status().content
    content = [{"type": "input_audio", "input_audio": {"data": base64.b64encode(question).decode(), "format": "wav"}}]
    text, samples, kinds = converse(server, content, temperature=0, max_tokens=70, seed=1)
    error_rate = word_error_rate(text, hear(samples, 24_000))
    print(f"word error rate {error_rate:.3f} over {len(text.split())} words")
    assert "forest" in text and error_rate < 0.1
    assert "text" in kinds[kinds.index("audio") :]
    assert "forest" not in server.log.read_text()


def test_a_killed_talker_changes_nothing(server):
    def status():
        return httpx.get(f"{server.url}/v1/status", timeout=60).json()

    options = {"seed": 4, "temperature": 0.7, "max_tokens": 80, "extra_body": {"ignore_eos": True}}
    text, samples, _ = converse(server, "Describe a storm.", **options)
    victims = [psutil.Process(status()["stages"]["talker"]["replicas"][0]["pid"])]
    again, samples_again, _ = converse(server, "Describe a storm.", lambda: victims and victims.pop().kill(), **options)
    assert again == text and status()["ingress"]["failovers"] == {"talker": 1}
    np.testing.assert_allclose(samples_again, samples, rtol=0, atol=1e-4)


async def test_a_call_and_its_secret_outlive_the_ingress_on_the_same_port(server):
    session = {"instructions": "Be brief.", "output_modalities": ["text"], "max_output_tokens": 12, "temperature": 0}
    async with httpx.AsyncClient(base_url=server.url, timeout=240) as http:
        secret = (await http.post("/v1/realtime/client_secrets", json={"session": session})).json()["value"]
        ingress = psutil.Process((await http.get("/v1/status")).json()["ingress"]["pid"])

    async def converse_about_ada(call):
        await call.type("My name is Ada.")
        await call.answer()

    async def answer_to_a_question(call):
        await call.type("What is my name?")
        return (await call.answer())["output"][0]["content"]

    async with raw_call(server.url, "resumable=true", key=secret) as call:
        await converse_about_ada(call)
        ingress.kill()
        await call.socket.wait_closed()
    # The launcher holds the port, so this waits for the new replica.
    async with raw_call(server.url, f"resume={call.created['resume']['token']}", key=secret) as resumed:
        answer = await answer_to_a_question(resumed)
    async with raw_call(server.url, key=secret) as undisturbed:
        await converse_about_ada(undisturbed)
        assert answer == await answer_to_a_question(undisturbed) and "Ada" in answer[0]["text"]


def test_it_talks_only_to_this_machine_and_stops_cleanly(server):
    processes = psutil.Process(server.pid).children(recursive=True)
    living = [psutil.Process(server.pid), *(p for p in processes if p.is_running() and p.status() != "zombie")]
    peers = {connection.raddr.ip for p in living for connection in p.net_connections() if connection.raddr}
    assert peers and peers <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    port = int(server.url.rpartition(":")[2])
    assert {c.laddr.ip for p in living for c in p.net_connections() if c.laddr and c.laddr.port == port} == {
        "127.0.0.1"
    }
    assert not any("ProxyActor" in "".join(process.cmdline()) for process in living)
    # This is the process that would ask cloud metadata addresses, and too briefly to be seen above.
    scripts = {Path(word).name for process in living for word in process.cmdline()}
    assert "log_monitor.py" in scripts and "dashboard.py" not in scripts
    refusals = []

    def stop():
        if not refusals:
            server.send_signal(signal.SIGINT)
            wait_until(lambda: httpx.get(f"{server.url}/health").status_code != 200, 30)
            refusals.append(httpx.post(f"{server.url}/v1/audio/speech", json={"input": "Too late."}))

    assert converse(server, "Describe a river.", stop, max_tokens=100, extra_body={"ignore_eos": True})[0]
    assert (refusals[0].status_code, refusals[0].json()["error"]["code"]) == (503, "unavailable")
    try:
        assert server.wait(120) == 0
    finally:
        server.terminate()  # Left running, it would hold gigabytes that later tests need.
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes), 30)
    assert "Traceback" not in server.log.read_text().partition("Stopping")[2]
