"""Every metric, named once. Ray exports each with the prefix `ray_omni_`, and adds `_total` to counters."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ray.util import metrics

from ray_omni.common.errors import OmniError, error_kinds

_SECONDS = [0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 20, 30, 60, 120, 300]
_RATIOS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 5]

# Each table maps a key of a report, or of a request's timings, to a metric's name and description.
# A histogram also has the boundaries of its buckets.
_CHANNEL_COUNTERS = {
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
    "finished_s": ("request_seconds", "From arrival to the end, of requests that finished.", _SECONDS),
    "real_time_factor": ("real_time_factor", "A finished request's time over the length of its speech.", _RATIOS),
}
_REQUEST_COUNTERS = {
    "playback_gaps": ("playback_gaps", "Times that a player that starts at once would run out of sound."),
    "playback_gap_s": ("playback_gap_seconds", "The length of those gaps."),
    "audio_s": ("audio_seconds", "Speech made."),
}
_REQUESTS = ("requests", "Requests ended, by finish reason, error code or `cancelled`.")
_FAILOVERS = ("failovers", "Requests that were restarted because a replica of this stage died.")
_INGRESS_GAUGES = {
    "in_flight": ("in_flight", "Requests in the ingress."),
    "calls": ("calls", "Open realtime calls."),
    "max_calls": ("max_calls", "The most calls that the ingress takes."),
}

_FINISHES = ("stop", "length", "tool_calls")


class _Counter:
    def __init__(self, name: str, description: str, **tags: str) -> None:
        self._counter = metrics.Counter(f"omni_{name}", description, tuple(tags))
        self._counter.set_default_tags(tags)
        self._total = 0.0
        # Prometheus sees no increase in a series that appears at 1, and Ray refuses to add 0.
        self._counter.inc(sys.float_info.min)

    def add(self, amount: float) -> None:
        self.raise_to(self._total + amount)

    def raise_to(self, total: float) -> None:
        """Match a total that is counted elsewhere."""
        if total > self._total:
            self._counter.inc(total - self._total)
            self._total = total


def _counters(table: Mapping[str, tuple[str, str]], stage: str) -> dict[str, _Counter]:
    return {key: _Counter(*entry, stage=stage) for key, entry in table.items()}


def _labelled(kind: Any, stage: str, name: str, description: str, *boundaries: list[float]) -> Any:
    """A gauge or a histogram that is labelled with its stage."""
    return kind(f"omni_{name}", description, *boundaries, tag_keys=("stage",)).set_default_tags({"stage": stage})


class StageMetrics:
    def __init__(self, pool: str) -> None:
        self._counters = _counters(_STAGE_COUNTERS | _CHANNEL_COUNTERS, pool)
        self._gauges = {key: _labelled(metrics.Gauge, pool, *entry) for key, entry in _STAGE_GAUGES.items()}

    def update(self, report: Mapping[str, Any]) -> None:
        values = {**report, **report["link"]}
        for key, counter in self._counters.items():
            counter.raise_to(values.get(key, 0))
        for key, gauge in self._gauges.items():
            gauge.set(values.get(key, 0))


class IngressMetrics:
    def __init__(self, pools: Iterable[str]) -> None:
        self._channel = _counters(_CHANNEL_COUNTERS, "ingress")
        self._sums = _counters(_REQUEST_COUNTERS, "ingress")
        self._failovers = {pool: _Counter(*_FAILOVERS, stage=pool) for pool in pools}
        outcomes = {*_FINISHES, "cancelled", *(kind.code for kind in error_kinds())}
        self._outcomes = {name: _Counter(*_REQUESTS, stage="ingress", outcome=name) for name in outcomes}
        self._gauges = {key: _labelled(metrics.Gauge, "ingress", *row) for key, row in _INGRESS_GAUGES.items()}
        self._histograms = {
            key: _labelled(metrics.Histogram, "ingress", *row) for key, row in _REQUEST_HISTOGRAMS.items()
        }

    def update(self, status: Mapping[str, int], channel: Mapping[str, float], failovers: Mapping[str, int]) -> None:
        for key, gauge in self._gauges.items():
            gauge.set(status[key])
        for key, counter in self._channel.items():
            counter.raise_to(channel.get(key, 0))
        for pool, count in failovers.items():
            self._failovers[pool].raise_to(count)

    def observe(self, outcome: str, timings: Mapping[str, Any]) -> None:
        """Record a request that has ended.

        Its first text and first audio count whatever the outcome. Otherwise callers who gave up would flatter them.
        """
        self._outcomes.get(outcome, self._outcomes[OmniError.code]).add(1)
        for key, counter in self._sums.items():
            counter.add(timings.get(key, 0))
        values = dict(timings)
        if outcome in _FINISHES:
            values["finished_s"] = timings["total_s"]
            if timings.get("audio_s"):
                values["real_time_factor"] = timings["total_s"] / timings["audio_s"]
        for key in values.keys() & self._histograms.keys():
            self._histograms[key].observe(values[key])
