"""python -m bench.real_size: talkers and vocoders at their published sizes, with random weights.

For Qwen3-Omni it writes 8 GB of shards to a temporary folder, and needs neither Ray nor vLLM. On a GPU it times
each stage with and without CUDA graphs.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from ray_omni.engines.torch import heap
from ray_omni.kernels import load_kernels
from ray_omni.loading.checkpoint import Checkpoint
from tests.support import bare
from tests.support.full_size import DATA, stored_shapes
from tests.support.qwen3_tts import stored_modules, write_configs

PREFIXES = {"talker": ("talker.", "thinker.model.embed_tokens."), "vocoder": ("code2wav.",)}
SHARD_BYTES = 1 << 29


def write_omni(folder: Path) -> dict[str, int]:
    """Returns each stage's number of parameters."""
    (folder / "config.json").write_text((DATA / "Qwen3-Omni-30B-A3B-Instruct.json").read_text())
    shapes = {
        name: shape for name, shape in stored_shapes(folder).items() if name.startswith(sum(PREFIXES.values(), ()))
    }
    write_random(folder, shapes)
    return {stage: sum(s.numel() for n, s in shapes.items() if n.startswith(own)) for stage, own in PREFIXES.items()}


def write_tts(folder: Path) -> dict[str, int]:
    with torch.device("meta"):
        model, codec = stored_modules(Checkpoint(str(write_configs(folder, "custom_voice", tiny=False))))
    del codec.encoder
    for where, module in (folder, model), (folder / "speech_tokenizer", codec):
        write_random(where, {name: tensor.shape for name, tensor in module.state_dict().items()})
    return {name: sum(map(torch.numel, m.parameters())) for name, m in [("talker", model), ("vocoder", codec)]}


MODELS = {"Qwen3-Omni": write_omni, "Qwen3-TTS-0.6B": write_tts}


def write_random(folder: Path, shapes: dict[str, torch.Size]) -> None:
    shards = {}
    size = 0
    for name, shape in shapes.items():
        shards[name] = f"{size // SHARD_BYTES}.safetensors"
        size += 2 * shape.numel()
    noise = torch.randn(1 << 22).bfloat16()

    def random(name: str) -> torch.Tensor:
        shape = shapes[name]
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith(("weight", "cluster_usage"))), dtype=torch.bfloat16)
        start = int(torch.randint(len(noise), ()))
        values = noise[start:] if start + shape.numel() <= len(noise) else noise.repeat(shape.numel() // len(noise) + 1)
        return values[: shape.numel()].view(shape) * (0.5 * shape[1:].numel() ** -0.5)

    for shard in set(shards.values()):
        save_file({name: random(name) for name in shapes if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def seconds_per_frame(stage: Any, folder: str, batch: int, frames: int) -> float:
    """For each of `batch` requests at once, after their first frames."""
    for key in range(batch):
        if stage.pool == "talker":
            bare.ask_talker(stage, folder, key, frames + 1)
        else:
            bare.ask_vocoder(stage, key, torch.randint(2048, (frames + 1, 16)).tolist())
    waiting = set(stage.tasks)
    while waiting:
        waiting -= {chunk.key for chunk in bare.step(stage)}
    started = time.perf_counter()
    while stage.tasks:
        bare.step(stage)
    return (time.perf_counter() - started) / frames


@torch.inference_mode()
def measure(folder: str, name: str, device_name: str, graphs: bool, batches: list[int], frames: int) -> dict:
    def peak() -> int:
        on_host = device.type == "cpu"
        return (
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            if on_host
            else torch.accelerator.max_memory_allocated()
        )

    transformers.logging.set_verbosity_error()
    device = torch.device(device_name)
    load_kernels(device, torch.bfloat16)  # Their code is no part of the weights.
    before = peak()
    sizes = {"requests": max(batches), "positions": frames + 32}
    stage = bare.speech_stage(folder, name, device, torch.bfloat16, graphs=graphs, **sizes)
    loading = peak() - before
    seconds = {}
    heap.after_loading()
    for batch in batches:
        seconds_per_frame(stage, folder, batch, 2)
        seconds[batch] = seconds_per_frame(stage, folder, batch, frames)
    found = {"load_bytes": loading, "seconds": seconds, "fallbacks": stage.stats()["fallbacks"]}
    if name == "vocoder":
        # A listener who is about to run dry gets segments of one frame, each of which reads all the weights.
        found["lone_frame_s"] = statistics.median(seconds_per_frame(stage, folder, 1, 1) for _ in range(5))
    return found


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def run(model: str, device: str, batches: list[int], frames: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, parameters in in_new_process(MODELS[model], Path(folder)).items():
            for graphs in (False, True) if device.startswith("cuda") else (False,):
                found = in_new_process(measure, folder, name, device, graphs, batches, frames)
                weights = 2 * parameters
                print(f"{model} {name} on {device}, bfloat16, CUDA graphs {'on' if graphs else 'off'}")
                print(f"  weights {weights / 1e9:.2f} GB, peak at load {found['load_bytes'] / weights:.2f} times that")
                for batch, seconds in found["seconds"].items():
                    print(f"  {batch} at once: {1000 * seconds:.1f} ms for an 80 ms frame of each", flush=True)
                if "lone_frame_s" in found:
                    print(f"  a segment of one frame: {1000 * found['lone_frame_s']:.1f} ms")
                for what, why in found["fallbacks"].items():
                    print(f"  without the {what}: {why}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.real_size", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--frames", type=int, default=16)
    options = parser.parse_args()
    for model in options.models:
        run(model, options.device, options.batches, options.frames)


if __name__ == "__main__":
    main()
