"""The autoscaling policies. Serve's controller imports this file, so it stays light."""

from typing import Any

from ray.serve.config import AutoscalingContext

#: Another ingress replica starts when calls take this share of the limit, since it needs time to load.
_CALL_LOAD_TARGET = 0.7


def by_runnable_work(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Count requests that could move. By open leases, every stage would look as busy as the slowest."""
    assert context.config
    runnable = sum((context.aggregated_metrics or {}).get("runnable", {}).values())
    waiting = context.total_queued_requests or 0
    return (runnable + waiting) / context.config.get_target_ongoing_requests(), {}


def by_requests_and_calls(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """The ingress's policy. Serve's own count would miss whatever comes by `ingress.port`."""
    assert context.config
    metrics = context.aggregated_metrics or {}
    requests = sum(metrics.get("requests", {}).values()) + (context.total_queued_requests or 0)
    call_load = sum(metrics.get("call_load", {}).values())
    return requests / context.config.get_target_ongoing_requests() + call_load / _CALL_LOAD_TARGET, {}
