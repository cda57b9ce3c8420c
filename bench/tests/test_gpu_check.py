"""`make gpu-check`, rehearsed on the CPU."""

import re
import subprocess
import sys

import pytest

from bench import gpu_check
from tests.support.checkpoints import write_qwen3

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.timeout(900)]


def test_it_plans_verifies_benchmarks_and_survives_a_crash(tmp_path, pytestconfig):
    qwen3 = write_qwen3(tmp_path / "qwen3")
    report = tmp_path / "report.md"
    command = [sys.executable, "-m", "bench.gpu_check", qwen3, "--report", report, "--concurrency", "2"]
    command.append("--skip-parts")
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    text = report.read_text()
    assert done.returncode == 0, text
    assert {"Plan", "Verify", "Start", "Benchmark", "Crash", "Status"} <= set(re.findall(r"## (.+): ok", text))
    for finding in "All agree", "2 at once: job_s", "ms a step, for", "The talker was killed", "79.977 s of sound":
        assert finding in text
    prompts, parts = ("text", "turns", "audio", "image", "video"), ("thinker", "talker", "predictor", "vocoder")
    assert re.findall(r"^(\w+) +(\w+) +ok ", text, re.M) == [(prompt, part) for prompt in prompts for part in parts]


def test_a_step_that_fails_is_reported_and_the_rest_still_run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_COMMAND", "false")
    monkeypatch.setattr(sys, "argv", ["", "--report", str(tmp_path / "report.md")])
    with pytest.raises(SystemExit) as exit:
        gpu_check.main()
    text = (tmp_path / "report.md").read_text()
    assert exit.value.code and "## Machine: ok" in text and "## Trained parts of parakeet_kokoro.yaml: FAILED" in text
    assert "## Crash: FAILED\n\n````\nThe server did not start" in text
