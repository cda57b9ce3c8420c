"""`Client` and the Ray Data example, in a process of the user's own beside `ray-omni serve`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ray_omni import Audio, Unavailable
from ray_omni.client import Client
from tests.support.cluster import wait_until
from tests.support.hearing import CPU_DEFAULT, hear, word_error_rate


@pytest.fixture(scope="module")
def run(launcher, tmp_path_factory):
    """One process does it all, since joining a cluster takes seconds."""
    server, folder = launcher.running(), tmp_path_factory.mktemp("attached")
    logged = len(server.log.read_text())
    # A user's shell does not have the server's home folder, where Ray's token is.
    environment = {k: v for k, v in launcher.environment.items() if not k.startswith("RAY_AUTH")} | {
        "HOME": str(folder)
    }
    command = [sys.executable, Path(__file__).with_name("attached.py"), server.url.rpartition(":")[2], folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    wait_until(lambda: server.log.read_text()[logged:].count("failed: invalid_request") == 2, 60)
    report = json.loads((folder / "results.json").read_text())
    return report | {"folder": folder, "output": done.stderr + server.log.read_text()[logged:]}


@pytest.mark.slow
def test_an_attached_client_chats_transcribes_and_reports(run):
    plain, from_a_loop = run["results"]
    text, heard, model = plain
    assert "Paris" in text and word_error_rate(text, heard) < 0.2 and model == CPU_DEFAULT and from_a_loop == plain


@pytest.mark.slow
def test_a_refused_request_logs_no_traceback(run):
    assert run["refusals"] == ["voice", "voice"] and "Traceback" not in run["output"]


@pytest.mark.slow
def test_the_ray_data_example_writes_a_wav_for_each_row(run):
    files = {path.name: Audio.load(path) for path in (run["folder"] / "speech").iterdir()}
    assert set(files) == {"welcome.wav", "hold.wav", "goodbye.wav"}
    assert "calling" in hear(files["welcome.wav"].samples, files["welcome.wav"].sample_rate)
    assert files["hold.wav"].seconds > files["goodbye.wav"].seconds > 0.5


def test_attaching_to_no_server_or_a_killed_one_fails_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (records := tmp_path / "ray-omni/servers").mkdir(parents=True)
    (records / "8001.json").write_text("{}")
    for port in 8000, 8001:
        with pytest.raises(Unavailable, match=f"port {port}"):
            Client.attach(port)
