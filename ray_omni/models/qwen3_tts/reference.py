"""The makers' package as the reference. It pins an older transformers, so it gets its own folder and process."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import snapshot_download

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.qwen3_tts.config import model_config
from ray_omni.models.reference import Choice
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Audio, Request

#: Installed without what they depend on, which they take from this environment.
_PINNED = (
    "qwen-tts==0.1.1 transformers==4.57.3 tokenizers==0.22.2 huggingface-hub==0.36.2 accelerate==1.12.0 einops==0.8.2 "
    "librosa==0.11.0 scipy==1.17.1 soundfile==0.14.0 audioread==3.1.0 lazy-loader==0.6 decorator==5.3.2 joblib==1.6.0 "
    "pooch==1.9.0 platformdirs==4.16.0"
)
_METHODS = {"custom_voice": "generate_custom_voice", "voice_design": "generate_voice_design"}


def package_job(checkpoint: Checkpoint, request: Request, device: str = "cpu", dtype: Any = torch.float32) -> dict:
    """A greedy request with `max_tokens`, in the package's terms."""
    kind, steps = model_config(checkpoint)["tts_model_type"], (request.talker.max_tokens or 0) + 1
    arguments: dict[str, Any] = {"text": request.say, "language": request.language, "max_new_tokens": steps}
    if clip := request.ref_audio:
        arguments |= {"ref_audio": (clip.samples, clip.sample_rate), "ref_text": request.ref_text}
        arguments["x_vector_only_mode"] = request.x_vector_only_mode
    else:
        arguments |= {"instruct": request.instructions} | ({"speaker": request.voice} if request.voice else {})
    if request.non_streaming_mode is not None:
        arguments["non_streaming_mode"] = request.non_streaming_mode
    name, revision = checkpoint.name, checkpoint.revision
    return {
        "model": (name if Path(name).is_dir() else snapshot_download(name, revision=revision), device, dtype),
        "method": _METHODS.get(kind, "generate_voice_clone"),
        "arguments": arguments | {"do_sample": False, "subtalker_dosample": False},
        "talker": {"min_new_tokens": steps} if request.talker.ignore_eos else {},
        "threads": torch.get_num_threads(),
        "codes": [],
    }


def follow(
    cases: Sequence[tuple[Checkpoint, Request, Reply]], device: str = "cpu", dtype: Any = torch.float32
) -> list[tuple[list[Choice], Audio]]:
    """Force the package along each reply, and its stop if it has one. Gives those choices, and the package's sound."""
    jobs = []
    for checkpoint, request, reply in cases:
        stop = [model_config(checkpoint)["talker_config"]["codec_eos_token_id"]] * (reply.finish_reason == "stop")
        codes = [code for frame in reply.codes for code in frame] + stop
        jobs.append(package_job(checkpoint, request, device, dtype) | {"codes": codes})
    followed = []
    for (_, _, reply), job, result in zip(cases, jobs, run_package(jobs), strict=True):
        places = (divmod(index, len(reply.codes[0])) for index in range(len(job["codes"])))
        steps = zip(places, job["codes"], result["scores"], strict=True)
        choices = [Choice("predictor" if n else "talker", at, code, scores, n) for (at, n), code, scores in steps]
        # It finds the end of a clip's sound by a division, which can leave one sample of it.
        (sound,) = result["sounds"]
        followed.append((choices, Audio(sound[len(sound) % 2 :], result["sample_rate"])))
    return followed


def run_package(jobs: list[dict]) -> list[dict]:
    environment = os.environ | {"PYTHONPATH": str(_installed()), "HF_HUB_OFFLINE": "1", "NUMBA_DISABLE_JIT": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(jobs, path := Path(folder, "jobs"))
        _run("run", [sys.executable, "-P", Path(__file__).with_name("package.py"), path, path], environment)
        return torch.load(path, weights_only=False)


def _installed() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ray-omni")
    folder = cache / f"qwen-tts-0.1.1-{sys.implementation.cache_tag}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            print(f"Installing qwen-tts, the reference for this model, into {folder}", file=sys.stderr)
            uv = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
            pip = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
            _run("be installed", [*pip, "--no-deps", "--upgrade", "--target", folder, *_PINNED.split()])
            (folder / "complete").touch()
    return folder


def _run(purpose: str, command: list[Any], environment: dict[str, str] | None = None) -> None:
    if (done := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
        raise ConfigError(f"model: qwen-tts, the reference for this model, could not {purpose}:\n{done.stderr[-2000:]}")
