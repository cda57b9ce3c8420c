"""python -m bench.real_size: Qwen3-Omni's talker and vocoder at their published sizes, with random weights.

It writes 8 GB of shards to a temporary folder, and needs neither Ray nor vLLM. On a GPU it times each stage with and
without CUDA graphs.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from ray_omni import Sampling
from ray_omni.engines.torch.talker import TalkerStage
from ray_omni.engines.vocoder import VocoderStage
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Site
from ray_omni.models.qwen3_omni.family import build_speech_stage
from ray_omni.pipeline.messages import AUDIO, CODES, WORDS, Chunk, Failed, Job, Prompt
from ray_omni.pipeline.settings import Pool
from tests.support.full_size import DATA, stored_shapes

PREFIXES = {"talker": ("talker.", "thinker.model.embed_tokens."), "vocoder": ("code2wav.",)}
SHARD_BYTES = 1 << 29


def write_random(folder: Path) -> dict[str, int]:
    """Returns each stage's number of parameters."""
    (folder / "config.json").write_text((DATA / "Qwen3-Omni-30B-A3B-Instruct.json").read_text())
    shapes = {
        name: shape for name, shape in stored_shapes(folder).items() if name.startswith(sum(PREFIXES.values(), ()))
    }
    shards, size = {}, 0
    for name, shape in shapes.items():
        shards[name] = f"{size // SHARD_BYTES}.safetensors"
        size += 2 * shape.numel()
    noise = torch.randn(1 << 22).bfloat16()

    def random(name: str) -> torch.Tensor:
        shape = shapes[name]
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")), dtype=torch.bfloat16)
        start = int(torch.randint(len(noise), ()))
        values = noise[start:] if start + shape.numel() <= len(noise) else noise.repeat(shape.numel() // len(noise) + 1)
        return values[: shape.numel()].view(shape) * (0.5 * shape[1:].numel() ** -0.5)

    for shard in set(shards.values()):
        save_file({name: random(name) for name in shapes if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return {stage: sum(s.numel() for n, s in shapes.items() if n.startswith(own)) for stage, own in PREFIXES.items()}


def seconds_per_frame(
    stage: TalkerStage | VocoderStage, config: transformers.PreTrainedConfig, batch: int, frames: int
) -> float:
    """For each of `batch` requests at once, after the step that reads their prompts."""
    talks = isinstance(stage, TalkerStage)
    prompt = Prompt([config.im_start_token_id, config.assistant_token_id, 198], talker_length=9)
    for n in range(batch):
        sampling = Sampling(temperature=0.9, top_k=50, seed=n, max_tokens=frames + 1, ignore_eos=True)
        given, made = (WORDS, CODES) if talks else (CODES, AUDIO)
        items = [[1000 + n + i, ""] for i in range(frames)] if talks else torch.randint(2048, (frames + 1, 16)).tolist()
        stage.add(Job(str(n), str(n), "", {made: [""]}, [given], prompt, sampling, voice="Ethan"))
        stage.feed(Chunk(str(n), given, 0, items, "stop", len(items)))
    notes, started = stage.step()[""], time.perf_counter()
    while stage.tasks:
        notes += stage.step()[""]
    assert not any(isinstance(note, Failed) for note in notes), notes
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

    device, config = torch.device(device_name), transformers.AutoConfig.from_pretrained(folder)
    pool = Pool(cuda_graphs=graphs, max_requests=max(batches), kv_cache_tokens=max(batches) * (frames + 32))
    before = peak()
    stage = build_speech_stage(Checkpoint(folder), config, Site(name, pool, device, torch.bfloat16), first_audio=False)
    loading = peak() - before
    seconds_per_frame(stage, config, 1, 2)
    return {
        "load_bytes": loading,
        "seconds": {batch: seconds_per_frame(stage, config, batch, frames) for batch in batches},
    }


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.real_size", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--frames", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name, parameters in in_new_process(write_random, Path(folder)).items():
            for graphs in (False, True) if options.device.startswith("cuda") else (False,):
                found = in_new_process(measure, folder, name, options.device, graphs, options.batches, options.frames)
                weights = 2 * parameters
                print(f"{name} on {options.device}, bfloat16, graphs {'on' if graphs else 'off'}")
                print(f"  weights {weights / 1e9:.2f} GB, peak at load {found['load_bytes'] / weights:.2f} times that")
                for batch, seconds in found["seconds"].items():
                    print(f"  {batch} at once: {1000 * seconds:.1f} ms for an 80 ms frame of each")


if __name__ == "__main__":
    main()
