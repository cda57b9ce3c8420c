"""A request's timings, as a log line and on another clock."""

from collections.abc import Mapping
from typing import Any

_STAGE_MARKS = ("start_s", "first_output_s", "end_s")
_MARKS = ("turn_end_s", "first_text_s", "first_audio_s", "total_s")


def summary(timings: Mapping[str, Any]) -> str:
    """The marks, then when each stage that finished began and ended, and how long it computed."""
    fields = [f"{name}={timings[name]:.3f}" for name in _MARKS if name in timings]
    for name, stage in timings.get("stages", {}).items():
        fields.append(f"{name}={stage['start_s']:.3f}..{stage['end_s']:.3f}/{stage['busy_s']:.3f}")
    return " ".join(fields)


def shifted(stages: Mapping[str, Mapping[str, float]], seconds: float) -> dict[str, dict[str, float]]:
    """The stages' timings, counted from this much earlier."""
    return {
        name: {key: value + seconds if key in _STAGE_MARKS else value for key, value in stage.items()}
        for name, stage in stages.items()
    }
