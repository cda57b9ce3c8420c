"""Every metric, named once. Ray exports each with the prefix `ray_omni_`, and adds `_total` to counters."""

from collections.abc import Mapping
from typing import Any

from ray.util import metrics

_SECONDS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120]
_RATIOS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 5]

# Each maps a key of a report, or of a request's timings, to a name and a description.
_LINK_COUNTERS = {
    "messages": ("connector_messages", "Messages sent."),
    "inline_bytes": ("connector_inline_bytes", "Bytes sent as msgpack."),
    "stored_bytes": ("connector_stored_bytes", "Bytes sent through the object store."),
    "send_s": ("connector_send_seconds", "Time spent packing and sending."),
    "receive_s": ("connector_receive_seconds", "Time spent fetching and unpacking."),
}
_STAGE_COUNTERS = {
    "steps": ("stage_steps", "Steps taken."),
    "stepped_requests": ("stage_stepped_requests", "Requests in those steps. Over steps, the mean batch size."),
    "busy_s": ("stage_busy_seconds", "Time spent in steps."),
    "computed_tokens": ("stage_computed_tokens", "Positions computed, of prompts and answers."),
    "cached_tokens": ("stage_cached_tokens", "Positions found in the prefix cache."),
    "sent_answer": ("stage_answer_tokens", "Answer tokens sent."),
    "sent_codes": ("stage_frames", "Speech frames sent."),
    "preemptions": ("stage_preemptions", "Requests that lost their KV blocks, to be recomputed."),
}
_STAGE_GAUGES = {
    "in_flight": ("stage_in_flight", "Requests in the stage."),
    "runnable": ("stage_queue", "Requests that have the input and the credit to move."),
    "kv_blocks_used": ("stage_kv_blocks_used", "KV blocks that requests hold."),
    "kv_blocks_total": ("stage_kv_blocks", "KV blocks in all."),
}
_REQUEST_HISTOGRAMS = {
    "first_text_s": ("first_text_seconds", "From arrival to the first token.", _SECONDS),
    "first_audio_s": ("first_audio_seconds", "From arrival to the first sound.", _SECONDS),
    "total_s": ("request_seconds", "From arrival to the end.", _SECONDS),
    "real_time_factor": ("real_time_factor", "A request's time over the length of its speech.", _RATIOS),
}
_REQUEST_COUNTERS = {
    "playback_gaps": ("playback_gaps", "Times that a listener who plays at once would run out of sound."),
    "playback_gap_s": ("playback_gap_seconds", "The length of those gaps."),
    "audio_s": ("audio_seconds", "Speech delivered."),
}
_REQUESTS = ("requests", "Requests ended, by finish reason, error code or `cancelled`.")
_FAILOVERS = ("failovers", "Requests that were restarted because a replica of this stage died.")
_IN_FLIGHT = ("in_flight", "Requests in the ingress.")


def _make(kind: Any, name: str, description: str, *tags: str, **options: Any) -> Any:
    return kind(f"omni_{name}", description, tag_keys=("stage", *tags), **options)


class _Totals:
    """Counters that follow running totals."""

    def __init__(self, table: Mapping[str, tuple[str, str]]) -> None:
        self._counters = {key: _make(metrics.Counter, *entry) for key, entry in table.items()}
        self._seen: dict[tuple[str, str], float] = {}

    def update(self, stage: str, totals: Mapping[str, Any]) -> None:
        for key, counter in self._counters.items():
            if (gain := totals.get(key, 0) - self._seen.get((stage, key), 0)) > 0:
                self._seen[stage, key] = totals[key]
                counter.inc(gain, {"stage": stage})


class StageMetrics:
    def __init__(self, pool: str) -> None:
        self._pool = pool
        self._totals = _Totals(_STAGE_COUNTERS | _LINK_COUNTERS)
        self._gauges = {key: _make(metrics.Gauge, *entry) for key, entry in _STAGE_GAUGES.items()}

    def update(self, report: Mapping[str, Any]) -> None:
        self._totals.update(self._pool, {**report, **report["link"]})
        for key, gauge in self._gauges.items():
            gauge.set(report.get(key, 0), {"stage": self._pool})


class IngressMetrics:
    def __init__(self) -> None:
        self._tags = {"stage": "ingress"}
        self._totals = _Totals(_LINK_COUNTERS | {"failovers": _FAILOVERS})
        self._requests, self._in_flight = (
            _make(metrics.Counter, *_REQUESTS, "outcome"),
            _make(metrics.Gauge, *_IN_FLIGHT),
        )
        self._counters = {key: _make(metrics.Counter, *entry) for key, entry in _REQUEST_COUNTERS.items()}
        self._histograms = {
            key: _make(metrics.Histogram, name, description, boundaries=boundaries)
            for key, (name, description, boundaries) in _REQUEST_HISTOGRAMS.items()
        }

    def update(self, in_flight: int, link: Mapping[str, float], failovers: Mapping[str, int]) -> None:
        self._in_flight.set(in_flight, self._tags)
        self._totals.update("ingress", link)
        for pool, count in failovers.items():
            self._totals.update(pool, {"failovers": count})

    def observe(self, outcome: str, timings: Mapping[str, Any]) -> None:
        self._requests.inc(1, self._tags | {"outcome": outcome})
        for key, counter in self._counters.items():
            if timings.get(key):
                counter.inc(timings[key], self._tags)
        if outcome in ("stop", "length"):
            factor = {"real_time_factor": timings["total_s"] / timings["audio_s"]} if timings.get("audio_s") else {}
            for key, value in {**timings, **factor}.items():
                if key in self._histograms:
                    self._histograms[key].observe(value, self._tags)
