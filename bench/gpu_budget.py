"""python -m bench.gpu_budget: what a frame of Qwen3-Omni or Qwen3-TTS asks of a GPU at full size. It needs no GPU.

It traces the talker, the code predictor and the vocoder for one request, with the vocoder on a single frame, which is
its worst case. A launch is a Triton kernel, a torch operator or a copy, inside a graph or not. A library may split a
product in two, which no trace shows. Then it builds every kernel that any stage of the four published models uses.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from tests.support import bare
from tests.support.checkpoints import write_qwen3, write_qwen25
from tests.support.full_size import full_size_folder
from tests.support.gpu_tracing import DEVICE, SHARED_MEMORY_KB, Tally, Tracer, build, counting, tracing
from tests.support.qwen3_tts import write_configs
from tests.support.rig import family_of

QWEN3 = "Qwen3-Omni-30B-A3B-Instruct"
H100_BYTES_PER_S = 3.35e12


def one_frame(tracer: Tracer, folder: Path) -> dict[str, Tally]:
    talker, vocoder = (bare.speech_stage(folder, name, DEVICE, torch.bfloat16) for name in ("talker", "vocoder"))
    bare.ask_talker(talker, folder, 0, frames=8)
    bare.ask_vocoder(vocoder, 0, [[0] * 16] * 2)
    tallies = {}
    for name, stage, earlier_steps in ("talker and predictor", talker, 3), ("vocoder", vocoder, 1):
        with counting(tracer):
            for _ in range(earlier_steps):
                bare.step(stage)
            tracer.take()
            made = [chunk for chunk in bare.step(stage) if len(chunk.items)]
        assert [len(chunk.items) for chunk in made] in ([1], [1920]), "the step did not make one frame"
        assert not stage.stats()["fallbacks"], stage.stats()["fallbacks"]
        tallies[name] = tracer.take()
    return tallies


def start_every_stage(folder: Path) -> None:
    """A stage's warm-up launches each variant of the kernels that it will use."""
    eager = {"cuda_graphs": False}
    small = eager | {"kv_cache_tokens": 2048}
    stages = {"thinker": small | {"engine": "torch"}, "talker": small, "vocoder": eager | {"max_requests": 1}}
    family = family_of(folder, stages=stages)
    if sound := getattr(family.config, "token2wav_config", None):
        sound.dit_config.num_hidden_layers = 1  # They are all alike, and slow to trace.
    for name in family.pools:
        family.build_stage(name, DEVICE)


@torch.inference_mode()
def budget(capabilities: list[int]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        tiny3 = write_qwen3(root / "tiny3")
        tiny25 = write_qwen25(root / "tiny25")
        models = {QWEN3: tiny3, "Qwen2.5-Omni-3B": tiny25, "Qwen2.5-Omni-7B": tiny25}
        folders = {name: full_size_folder(name, tiny, root / name) for name, tiny in models.items()}
        tts = write_configs(root / "tts", "custom_voice", tiny=False)
        with tracing() as tracer:
            # Building these two stages is all that starting Qwen3-TTS does with the kernels.
            omni_frame = one_frame(tracer, folders[QWEN3])
            tts_frame = one_frame(tracer, tts)
            for folder in folders.values() if capabilities else ():
                start_every_stage(folder)
    shared = {f"sm{capability}": build(tracer, capability) for capability in capabilities}
    return summed(omni_frame) | {
        "qwen3_tts": summed(tts_frame),
        "built_for": list(shared),
        "most_shared_bytes": shared,
        "kernels": sorted({kernel.__name__ for kernel, _, _ in tracer.variants.values()}),
        "variants": len(tracer.variants),
    }


def summed(tallies: dict[str, Tally]) -> dict[str, Any]:
    moved = sum(tally.bytes_moved for tally in tallies.values())
    return {
        "launches_per_frame": sum(tally.launches.total() for tally in tallies.values()),
        "syncs_per_frame": sum(tally.syncs.total() for tally in tallies.values()),
        "bytes_per_frame": round(moved),
        "h100_floor_ms": round(1000 * moved / H100_BYTES_PER_S, 2),
        "stages": {
            name: {
                "launches": dict(tally.launches.most_common()),
                "syncs": tally.syncs,
                "bytes": round(tally.bytes_moved),
            }
            for name, tally in tallies.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_budget", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--build", type=int, nargs="*", choices=SHARED_MEMORY_KB, default=list(SHARED_MEMORY_KB))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = budget(options.build)
    if options.json:
        print(json.dumps(found, indent=1))
        return
    tts = found.pop("qwen3_tts")
    for model, frame in ("Qwen3-TTS-0.6B", tts), (QWEN3, found):
        print(model)
        for name, stage in frame.pop("stages").items():
            launches = sum(stage["launches"].values())
            syncs = sum(stage["syncs"].values())
            print(f"  {name}: {launches} launches, {syncs} syncs, {stage['bytes'] / 1e9:.2f} GB")
        for name in tts:
            print(f"  {name}: {frame[name]}")
    for name in (name for name in found if name not in tts):
        print(f"{name}: {found[name]}")


if __name__ == "__main__":
    main()
