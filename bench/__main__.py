"""python -m bench [SCENARIO...]: the project beside its baselines, as a table, JSON and a plot."""

import argparse
import json
import math
import os
import platform
import tempfile
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure

from bench.bursts import bursts, growth
from bench.calls import calls
from bench.comparison import Comparison, Setup, Side
from bench.grammar import grammar
from bench.hearing import hearing, parakeet
from bench.launch import launch
from bench.llama import int4, int8
from bench.long_file import long_file
from bench.overheads import overhead, scale, transfer
from bench.realtime import conversation, conversation_large
from bench.scenarios import cpu, failover, first_audio, qwen3, qwen25, split
from bench.speech import qwen3_tts
from bench.voice_speed import voices
from ray_omni.load import spread

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        *(
            conversation,
            conversation_large,
            calls,
            hearing,
            parakeet,
            long_file,
            voices,
            qwen3,
            qwen25,
            qwen3_tts,
            cpu,
            int8,
            int4,
            grammar,
        ),
        *(overhead, transfer, scale, first_audio, split, failover, bursts, growth, launch),
    )
}


def summarise(side: Side) -> dict[str, dict[str, float]]:
    return {name: spread([measures[name] for measures in side.rounds]) for name in side.rounds[0]}


def gains(comparison: Comparison) -> dict[str, float]:
    """How many times better than the baseline each median is."""
    if not comparison.baseline:
        return {}
    ours = summarise(comparison.ours)
    theirs = summarise(comparison.baseline)
    ratios = {name: theirs[name]["median"] / (ours[name]["median"] or math.nan) for name in ours if name in theirs}
    return {name: 1 / ratio if name == "tokens_per_s" else ratio for name, ratio in ratios.items()}


def print_table(comparison: Comparison) -> None:
    sides = [side for side in (comparison.ours, comparison.baseline) if side]
    gain = gains(comparison)
    print(
        f"\n{comparison.title}\n  {'median (min to max)':<20}" + "".join(f"{side.name:<30}" for side in sides) + "gain"
    )
    for name in comparison.ours.rounds[0]:
        cells = ["{median:.3g} ({min:.3g} to {max:.3g})".format(**summarise(side)[name]) for side in sides]
        print(f"  {name:<20}" + "".join(f"{cell:<30}" for cell in cells) + (f"{gain[name]:.2f}x" if gain else ""))
    if "peak_memory_mb" in comparison.ours.details:
        print(f"  {'peak_memory_mb':<20}" + "".join(f"{side.details['peak_memory_mb']:<30.0f}" for side in sides))
    totals = comparison.ours.details.get("per_round", {})
    for pool in dict.fromkeys(key.partition(".")[0] for key in totals):
        own = (f"{key.partition('.')[2]} {value:.3g}" for key, value in totals.items() if key.startswith(f"{pool}."))
        print(f"  {pool}, per round: {', '.join(own)}", flush=True)


def plot(comparisons: list[Comparison], path: Path) -> None:
    figure = Figure(figsize=(9, 2.1 * len(comparisons)), layout="constrained")
    for axes, comparison in zip(figure.subplots(len(comparisons), squeeze=False)[:, 0], comparisons, strict=True):
        names = [name for name in comparison.ours.rounds[0] if name not in ("tokens_per_s", "real_time_factor")]
        for shift, side in zip((-0.2, 0.2), (comparison.ours, comparison.baseline), strict=True):
            if side:
                found = [summarise(side)[name] for name in names]
                errors = [[f["median"] - f["min"] for f in found], [f["max"] - f["median"] for f in found]]
                bars = axes.bar(
                    [n + shift for n in range(len(names))],
                    [f["median"] for f in found],
                    0.4,
                    yerr=errors,
                    label=side.name,
                )
                axes.bar_label(bars, fmt="%.3g", fontsize=8)
        axes.set(title=comparison.title, ylabel="seconds", xticks=range(len(names)), xticklabels=names)
        axes.margins(y=0.2)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)} (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--checkout",
        type=Path,
        help="another checkout of this project, as a baseline of `calls`, `launch` and `overhead`",
    )
    parser.add_argument("--out", type=Path, default=Path("bench/results"))
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"unknown scenario {unknown.pop()}")
    options.out.mkdir(parents=True, exist_ok=True)
    comparisons: list[Comparison] = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.scenarios or SCENARIOS:
            for comparison in SCENARIOS[name](Setup(Path(folder), options.rounds, options.checkout)):
                comparisons.append(comparison)
                print_table(comparison)
    machine = {"cores": os.cpu_count(), "platform": platform.platform()}
    results = [asdict(comparison) | {"gains": gains(comparison)} for comparison in comparisons]
    (options.out / "results.json").write_text(json.dumps({"machine": machine, "comparisons": results}, indent=1))
    plot(comparisons, options.out / "results.png")
    print(f"\nWrote results.json and results.png to {options.out}")


if __name__ == "__main__":
    main()
