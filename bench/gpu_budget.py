"""python -m bench.gpu_budget: what a frame of Qwen3-Omni or Qwen3-TTS asks of a GPU at full size. It needs no GPU.

It traces the talker, the code predictor and the vocoder for one request, with the vocoder on a single frame, which is
its worst case. A launch is a Triton kernel, a torch operator or a copy, inside a graph or not. A library may split a
product in two, which no trace shows.

It then looks for steps that run a network outside a graph, while a second request joins the first, and in the
listeners' decoding. Last, it builds every kernel that any stage of the four published models uses.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from ray_omni.models.parakeet.transducer import TransducerInput
from ray_omni.models.whisper.recogniser import Added
from ray_omni.pipeline.worker.stage import Stage
from tests.support import bare
from tests.support.checkpoints import write_qwen3, write_qwen25
from tests.support.full_size import full_size_folder
from tests.support.gpu_tracing import DEVICE, SHARED_MEMORY_KB, Tally, Tracer, build, counting, tracing
from tests.support.parakeet import write_parakeet
from tests.support.qwen3_tts import write_configs
from tests.support.rig import family_of

QWEN3 = "Qwen3-Omni-30B-A3B-Instruct"
H100_BYTES_PER_S = 3.35e12


def speech_stages(folder: Path) -> list[Stage]:
    """They have graphs only for two requests and short prompts, since each graph is slow to trace."""
    sizes = {"requests": 2, "positions": 24}
    return [bare.speech_stage(folder, name, DEVICE, torch.bfloat16, **sizes) for name in ("talker", "vocoder")]


def one_frame(tracer: Tracer, folder: Path, talker: Stage, vocoder: Stage) -> dict[str, Tally]:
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


def traced_steps(tracer: Tracer, steps: Iterable[Callable[[], object]]) -> list[Tally]:
    tallies = []
    for step in steps:
        tracer.take()
        with counting(tracer):
            step()
        tallies.append(tracer.take())
    return tallies


def steps_as_another_joins(tracer: Tracer, folder: Path, talker: Stage, vocoder: Stage) -> list[Tally]:
    """The first request is still running. The vocoder gets a first frame and segments of several sizes."""
    bare.ask_talker(talker, folder, 1, frames=8)
    bare.ask_vocoder(vocoder, 1, [[0] * 16] * 20)
    return traced_steps(tracer, [partial(bare.step, talker)] * 3 + [partial(bare.step, vocoder)] * 4)


def listening_steps(tracer: Tracer, parakeet: Path, **keys: Any) -> list[Tally]:
    """Decoding with whisper-base and a tiny Parakeet. Their sizes make no difference to what is in a graph."""
    whisper, transducer = (
        family_of(model, stages={"listener": {"max_requests": 4, **keys}}).build_stage("listener", DEVICE).recogniser
        for model in ("openai/whisper-base", parakeet)
    )
    steps = [partial(whisper.decode, [0, 1], [Added([7] * count), Added([7])]) for count in (1, 3, 9)]
    search = transducer.decoder.start(torch.zeros(8193, dtype=torch.bool, device=DEVICE))
    frame = torch.zeros(search.memory.shape[1], dtype=torch.bfloat16, device=DEVICE)
    steps += [partial(transducer.decode, range(rows), [TransducerInput(search, frame)] * rows) for rows in (1, 3)]
    return traced_steps(tracer, steps)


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
        parakeet = write_parakeet(root / "parakeet")
        with tracing() as tracer:
            # Building its two stages is all that starting Qwen3-TTS does with the kernels.
            frames = []
            running = listening_steps(tracer, parakeet)
            for folder in folders[QWEN3], tts:
                stages = speech_stages(folder)
                frames.append(one_frame(tracer, folder, *stages))
                running += [*frames[-1].values(), *steps_as_another_joins(tracer, folder, *stages)]
            omni_frame, tts_frame = frames
            for folder in folders.values() if capabilities else ():
                start_every_stage(folder)
    shared = {f"sm{capability}": build(tracer, capability) for capability in capabilities}
    return summed(omni_frame) | {
        "qwen3_tts": summed(tts_frame),
        "steps_traced": len(running),
        "steps_outside_a_graph": sum(tally.runs_a_network_eagerly for tally in running),
        "built_for": list(shared),
        "most_shared_bytes": shared,
        "kernels": sorted({kernel.__name__ for kernel, _, _ in tracer.variants.values()}),
        "variants": len(tracer.variants),
    }


def summed(tallies: dict[str, Tally]) -> dict[str, Any]:
    moved = sum(tally.bytes_moved for tally in tallies.values())
    return {
        "launches_per_frame": sum(tally.launches.total() for tally in tallies.values()),
        "launches_outside_a_graph": sum(tally.eager_launches.total() for tally in tallies.values()),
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
