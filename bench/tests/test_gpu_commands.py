"""What can be known of the GPU path with no GPU: that it builds, what it launches, and that its test command runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton is for Linux alone")
pytestmark = [pytest.mark.slow, pytest.mark.extended]
ROOT = Path(__file__).parents[2]


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(1500)
def test_every_kernel_builds_at_the_published_sizes_and_a_frame_is_within_budget():
    found = json.loads(run("-m", "bench.gpu_budget", "--json"))
    assert found["built_for"] == ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120"]
    assert 500 < found["launches_per_frame"] <= 750 and found["syncs_per_frame"] == 2
    assert found["steps_traced"] > 20 and found["steps_outside_a_graph"] == 0
    sources = "".join(path.read_text() for path in (ROOT / "ray_omni/kernels/cuda").glob("*.py"))
    assert len(found["kernels"]) == sources.count(" launch(") - sources.count("def launch(")
    # Fifteen passes through the predictor's 157 MB alone are 2.4 GB.
    assert 2.8e9 < found["bytes_per_frame"] < 4e9
    tts = found["qwen3_tts"]
    assert 500 < tts["launches_per_frame"] <= 750 and tts["syncs_per_frame"] == 2
    assert 2.8e9 < tts["bytes_per_frame"] < 4e9


def test_the_gpu_command_needs_only_torch_transformers_pydantic_and_the_kernels():
    absent = ["ray", "vllm", "pytest", "msgspec", "fastapi", "av", "soxr", "torchvision", "PIL", "psutil"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import ray_omni.kernels.cuda; "
    code += "from bench.gpu import main; main()"
    assert "ok      tiny Qwen3-Omni" in run("-c", code, "--device", "cpu", "--tests-only")
