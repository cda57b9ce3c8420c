"""python -m bench.rehearsal: a simulation of Qwen3-Omni and Qwen3-TTS at an H100's pace, with no GPU.

The ingress, leases, credit, connectors, object store and schedulers are real. Each stage has a simulated GPU of its
own, which takes as long over a step as `step_times.py` estimates. The thinker runs on the torch engine, not on vLLM.
"""

import argparse
import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import transformers

from bench.rehearsal import load, servers
from bench.rehearsal.step_times import STEP_COSTS

_KINDS = {"omni": ("text", "speech"), "tts": ("reading",)}
_BATCHES = (1, 16, 64, 256)


def print_step_times(model: str) -> None:
    print(f"\nEstimated steps of {model}, in ms for {', '.join(map(str, _BATCHES))} tokens or frames")
    for step, cost in STEP_COSTS[model].items():
        times = "".join(f"{1000 * cost.seconds(items):7.1f}" for items in _BATCHES)
        print(f"  {step:<10}{times}  {cost.source}")


def print_result(result: dict[str, Any]) -> None:
    print(
        "  {kind}, {at_once} at once: first audio {first_audio_ms:.1f} ms (slowest {slowest_first_audio_ms:.0f}), "
        "of which the devices {device_ms:.1f} and our own {own_ms:.1f}; worst gap {worst_gap_ms:.0f} ms; "
        "{streams_fed:.0f} streams fed".format(**result)
    )
    print(f"    Our own, in ms: {', '.join(f'{leg} {ms:.1f}' for leg, ms in result['own_ms_by_leg'].items())}")
    costs = (
        f"{name} {result['cpu_ms_per_frame'][name]:.3f} ms ({streams:.0f} streams a core)"
        for name, streams in result["streams_per_core"].items()
    )
    print(f"    CPU for a frame: {', '.join(costs)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rehearsal", description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=servers.LAYOUTS, default=list(servers.LAYOUTS))
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--requests", type=int, default=12, help="the least number for each load")
    parser.add_argument("--json", type=Path, help="where to write the results too")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("This is a simulation. No GPU is used.")
    for model in dict.fromkeys(servers.LAYOUTS[name].model for name in options.layouts):
        print_step_times(model)

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        model_folder = cache(lambda model: servers.write_model(model, Path(scratch, f"{model}_model")))
        for name in options.layouts:
            layout = servers.LAYOUTS[name]
            logs = Path(scratch, name)
            print(f"\n{name}", flush=True)
            with servers.serving(layout, model_folder(layout.model), logs) as server:
                for kind in _KINDS[layout.model]:
                    for at_once in options.concurrency:
                        found = load.measure(server, logs, kind, at_once, max(options.requests, 2 * at_once))
                        results.append({"layout": name, "kind": kind, "at_once": at_once, **found})
                        print_result(results[-1])
    if options.json:
        options.json.write_text(json.dumps({"is_simulation": True, "results": results}, indent=1))


if __name__ == "__main__":
    main()
