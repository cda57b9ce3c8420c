"""The stages' autoscaling policy. Serve's controller imports this file, so it stays light."""

from typing import Any

from ray.serve.config import AutoscalingContext


def by_runnable_work(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Count requests that could move. By open leases, every stage would look as busy as the slowest."""
    assert context.config
    runnable = sum((context.aggregated_metrics or {}).get("runnable", {}).values())
    waiting = context.total_queued_requests or 0
    return (runnable + waiting) / context.config.get_target_ongoing_requests(), {}
