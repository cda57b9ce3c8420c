"""The makers' package as the reference. It pins an older transformers, so it gets its own folder and process."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from huggingface_hub import snapshot_download

from ray_omni.common.cache import cache_path
from ray_omni.common.errors import ConfigError
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.media.items import Audio
from ray_omni.models.qwen3_tts.config import CLIP_SAMPLE_RATE, model_config
from ray_omni.parts.verification import Choice, ReferenceRun, Verification, sweep
from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Request, Sampling

#: These are installed without what they depend on, which they take from this environment.
_PINNED = (
    "qwen-tts==0.1.1 transformers==4.57.3 tokenizers==0.22.2 huggingface-hub==0.36.2 accelerate==1.12.0 einops==0.8.2 "
    "librosa==0.11.0 scipy==1.17.1 soundfile==0.14.0 audioread==3.1.0 lazy-loader==0.6 decorator==5.3.2 joblib==1.6.0 "
    "pooch==1.9.0 platformdirs==4.16.0"
)
#: The package's method for each `tts_model_type`.
_METHODS = {
    "custom_voice": "generate_custom_voice",
    "voice_design": "generate_voice_design",
    "base": "generate_voice_clone",
}
_VERIFIED_FRAMES = 25


class Qwen3TtsVerification(Verification):
    def __init__(self, checkpoint: Checkpoint, speaker: str | None, clones: bool) -> None:
        self._checkpoint = checkpoint
        self._speaker = speaker
        self._clones = clones

    def requests(self) -> dict[str, Request]:
        """Both ways of giving a text, and for a model that clones, both ways of giving a clip."""
        talker = Sampling(temperature=0, max_tokens=_VERIFIED_FRAMES, ignore_eos=True)
        # Tokenizers differ in whether they cut a word at a capital letter.
        text = "Tell me about the sea, and then about my iPhone."
        request = Request(say=text, speak=True, language="English", talker=talker, return_codes=True)
        if self._clones:
            request = replace(request, ref_audio=_noisy_sweep(), ref_text="A rise.")
        else:
            request = replace(request, instructions="A calm, low voice.", voice=self._speaker)
        requests = {
            "whole": replace(request, non_streaming_mode=True),
            "pieces": replace(request, non_streaming_mode=False),
        }
        if self._clones:
            requests["vector"] = replace(request, x_vector_only_mode=True)
        return requests

    def follow(
        self, cases: Sequence[tuple[Request, Reply]], device: torch.device, dtype: torch.dtype
    ) -> list[ReferenceRun]:
        return follow([(self._checkpoint, request, reply) for request, reply in cases], str(device), dtype)


def _noisy_sweep() -> Audio:
    """A pure tone would leave most of the mel bands to rounding."""
    tone = sweep(CLIP_SAMPLE_RATE).samples
    hiss = np.random.default_rng(0).normal(0, 0.01, len(tone)).astype(np.float32)
    return Audio(tone + hiss, CLIP_SAMPLE_RATE)


def package_job(
    checkpoint: Checkpoint, request: Request, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> dict[str, Any]:
    """A greedy request that has `max_tokens`, in the terms of `package.py`."""
    steps = (request.talker.max_tokens or 0) + 1
    arguments: dict[str, Any] = {
        "text": request.say,
        "language": request.language,
        "max_new_tokens": steps,
        "do_sample": False,
        "subtalker_dosample": False,
    }
    if clip := request.ref_audio:
        arguments["ref_audio"] = (clip.samples, clip.sample_rate)
        arguments["ref_text"] = request.ref_text
        arguments["x_vector_only_mode"] = request.x_vector_only_mode
    else:
        arguments["instruct"] = request.instructions
        if request.voice:
            arguments["speaker"] = request.voice
    if request.non_streaming_mode is not None:
        arguments["non_streaming_mode"] = request.non_streaming_mode

    folder = checkpoint.name
    if not checkpoint.is_folder:
        folder = snapshot_download(checkpoint.name, revision=checkpoint.revision)
    return {
        "model": (folder, device, dtype),
        "method": _METHODS[model_config(checkpoint)["tts_model_type"]],
        "arguments": arguments,
        "talker": {"min_new_tokens": steps} if request.talker.ignore_eos else {},
        "threads": torch.get_num_threads(),
        "codes": [],
    }


def follow(
    cases: Sequence[tuple[Checkpoint, Request, Reply]], device: str = "cpu", dtype: torch.dtype = torch.float32
) -> list[ReferenceRun]:
    """Force the package along the codes of each reply, and along its stop code if it stopped by itself."""
    jobs = []
    for checkpoint, request, reply in cases:
        codes = [code for frame in reply.codes for code in frame]
        if reply.finish_reason == "stop":
            codes.append(model_config(checkpoint)["talker_config"]["codec_eos_token_id"])
        jobs.append(package_job(checkpoint, request, device, dtype) | {"codes": codes})

    runs = []
    for (_, _, reply), job, result in zip(cases, jobs, run_package(jobs), strict=True):
        choices = []
        for index, (code, scores) in enumerate(zip(job["codes"], result["scores"], strict=True)):
            frame, group = divmod(index, len(reply.codes[0]))
            choices.append(Choice("predictor" if group else "talker", frame, code, scores, group))
        # The package finds the end of a clip's sound by a division, which can leave one sample of the clip.
        (sound,) = result["sounds"]
        runs.append(ReferenceRun(choices, Audio(sound[len(sound) % 2 :], result["sample_rate"])))
    return runs


def run_package(jobs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    environment = os.environ | {"PYTHONPATH": str(_installed()), "HF_HUB_OFFLINE": "1", "NUMBA_DISABLE_JIT": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    script = Path(__file__).with_name("package.py")
    with tempfile.TemporaryDirectory() as folder:
        # The script writes its results over the jobs.
        path = Path(folder, "jobs")
        torch.save(jobs, path)
        _run("run", [sys.executable, "-P", script, path, path], environment)
        return torch.load(path, weights_only=False)


def _installed() -> Path:
    """The folder that has the package. The first call installs it there."""
    folder = cache_path(f"qwen-tts-0.1.1-{sys.implementation.cache_tag}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            print(f"Installing qwen-tts, the reference for this model, into {folder}", file=sys.stderr)
            _run("be installed", [*_installer(), "--no-deps", "--upgrade", "--target", folder, *_PINNED.split()])
            (folder / "complete").touch()
    return folder


def _installer() -> list[str]:
    """An environment that uv made has no pip."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if uv := shutil.which("uv", path=search_path):
        return [uv, "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def _run(purpose: str, command: list[Any], environment: dict[str, str] | None = None) -> None:
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ConfigError(f"model: qwen-tts, the reference for this model, could not {purpose}:\n{done.stderr[-2000:]}")
