"""python -m bench.gpu: the GPU tests, then the real-size benchmark.

It needs only torch, transformers, Triton, Numba and pydantic.
It exits with 1 if a test fails, after running all the rest.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from bench import real_size
from ray_omni.kernels import load_kernels
from tests.support import bare
from tests.support.checkpoints import write_qwen3
from tests.support.kernel_cases import CASES, check

#: Each seed has sizes of its own, and so is a build of its own.
_SEEDS = {torch.float32: range(3), torch.bfloat16: range(3, 6)}
#: Each request's frames and sampling: batches that shrink, are padded, and mix every kind of draw.
_REQUESTS = [(100, {}), (21, {"temperature": 0}), (9, {"top_k": 0, "top_p": 0.9})]


def check_kernel(name: str, device: torch.device) -> None:
    for dtype, seeds in _SEEDS.items():
        for seed in seeds:
            check(name, load_kernels(device, dtype), seed)


def speak(folder: Path, device: torch.device, graphs: bool) -> tuple[list, list]:
    talker, vocoder = (
        bare.speech_stage(folder, name, device, torch.float32, graphs=graphs, requests=len(_REQUESTS))
        for name in ("talker", "vocoder")
    )
    for key, (frames, sampling) in enumerate(_REQUESTS):
        bare.ask_talker(talker, folder, key, frames, **sampling)
    codes = bare.finish(talker)
    for key, own in enumerate(codes):
        bare.ask_vocoder(vocoder, key, own)
    sounds = bare.finish(vocoder)
    for stats in talker.stats(), vocoder.stats():
        assert not stats["fallbacks"], stats["fallbacks"]
        assert device.type == "cpu" or bool(stats["graph_replays"]) == graphs
    return codes, sounds


def check_speech(folder: Path, device: torch.device, graphs: bool) -> None:
    """The codes must be the CPU's, which the test suite holds to transformers, and the sound transformers' own."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        codes, sounds = speak(folder, device, graphs)
    assert [len(own) for own in codes] == [frames for frames, _ in _REQUESTS]
    assert codes == speak(folder, torch.device("cpu"), graphs)[0], "the codes differ from the CPU's"
    code2wav = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder).code2wav
    for own, sound in zip(codes, sounds, strict=True):
        torch.testing.assert_close(
            torch.tensor(sound), code2wav(torch.tensor(own).T[None]).flatten(), rtol=0, atol=1e-4
        )


def tests(folder: Path, device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    for name in CASES:
        yield name, partial(check_kernel, name, device)
    for graphs in (False, True) if device.type == "cuda" else (False,):
        yield f"tiny Qwen3-Omni, CUDA graphs {'on' if graphs else 'off'}", partial(check_speech, folder, device, graphs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device, help="cpu rehearses it with the CPU's kernels")
    parser.add_argument("--tests-only", action="store_true")
    options = parser.parse_args()
    started = time.monotonic()
    failed = 0
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU here")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kernels = load_kernels(options.device, torch.float32)
    if kernels.fallbacks:
        sys.exit(f"The device's kernels did not load: {kernels.fallbacks}")
    print(f"{kernels.name} kernels on {torch.cuda.get_device_name() if options.device.type == 'cuda' else 'the CPU'}")
    with tempfile.TemporaryDirectory() as folder:
        for name, test in tests(write_qwen3(Path(folder)), options.device):
            try:
                torch.inference_mode()(test)()
                print(f"ok      {name}", flush=True)
            except Exception:
                failed += 1
                print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
    for model in () if options.tests_only else real_size.MODELS:
        real_size.run(model, str(options.device), *(([1, 16, 64], 32) if options.device.type == "cuda" else ([1], 8)))
    print(f"{failed} failed, in {time.monotonic() - started:.0f} s")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
