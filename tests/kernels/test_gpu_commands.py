"""What can be known of the GPU path with no GPU: that it builds, what it launches, and that its test command runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.rig import family_of

tracing = pytest.importorskip("bench.tracing", reason="Triton is for Linux alone")
ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(1500)
def test_every_kernel_builds_at_the_published_sizes_and_a_frame_is_within_budget():
    found = json.loads(run("-m", "bench.gpu_budget", "--json"))
    assert found["built_for"] == ["sm80", "sm86", "sm89", "sm90", "sm100"]
    assert 500 < found["launches_per_frame"] <= 1100 and 2 <= found["syncs_per_frame"] <= 3
    sources = "".join(path.read_text() for path in (ROOT / "ray_omni/kernels/cuda").glob("*.py"))
    assert len(found["kernels"]) == sources.count(" launch(") - sources.count("def launch(")
    # Fifteen passes through the predictor's 157 MB alone are 2.4 GB.
    assert 2.8e9 < found["bytes_per_frame"] < 4e9
    tts = found["qwen3_tts"]
    assert 500 < tts["launches_per_frame"] <= 1100 and 2 <= tts["syncs_per_frame"] <= 3
    assert 2.8e9 < tts["bytes_per_frame"] < 4e9


@pytest.mark.parametrize(
    ("work", "syncs"),
    [
        (lambda x: x + torch.tensor([1.0], device=x.device), 1),
        (lambda x: x[[0, 1]].tolist(), 2),
        (lambda x: torch.ones(2).to(x.device) + x.cpu().to(x.device), 3),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True) * x, 0),
    ],
)
@torch.inference_mode()
def test_the_trace_sees_each_way_of_making_the_host_wait(work, syncs):
    x = torch.ones(2, device=tracing.DEVICE)
    with tracing.counting(tracer := tracing.Tracer()):
        work(x)
    assert tracer.tally.syncs.total() == syncs


def test_every_graph_stays_on_the_device(qwen):
    small = {"kv_cache_tokens": 64, "max_requests": 2}
    family = family_of(
        qwen, stages={"thinker": small | {"engine": "torch"}, "talker": small, "vocoder": {"max_requests": 1}}
    )
    with tracing.tracing() as tracer:
        assert [family.build_stage(name, tracing.DEVICE).stats()["fallbacks"] for name in family.pools] == [{}] * 3
    assert tracer.captured >= 2 + 2 + 4


def test_the_gpu_command_needs_only_torch_transformers_and_the_kernels():
    absent = ["ray", "vllm", "pydantic", "pytest", "msgspec", "fastapi", "av", "soxr", "torchvision", "PIL", "psutil"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import ray_omni.kernels.cuda; "
    code += "from bench.gpu import main; main()"
    assert "ok      tiny Qwen3-Omni" in run("-c", code, "--device", "cpu", "--tests-only")
