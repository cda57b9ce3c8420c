"""Each pool as a Serve deployment."""

from typing import Any

from ray import serve

from ray_omni.cluster.ray_internals import with_version
from ray_omni.cluster.rollout import rolls
from ray_omni.cluster.stage_replica import StageReplica
from ray_omni.cluster.versions import version_of
from ray_omni.parts.family import Family
from ray_omni.pipeline.settings import Flow, Placement, Pool


def _actor_options(placement: Placement) -> dict[str, Any]:
    options: dict[str, Any] = {"num_cpus": placement.cpus, "resources": dict(placement.resources)}
    if isinstance(placement, Pool):
        options["num_gpus"] = placement.gpus or 0
    if placement.accelerator_type:
        options["accelerator_type"] = placement.accelerator_type
    return options


def deployment_options(placement: Placement, flow: Flow, policy: str) -> dict[str, Any]:
    replicas = placement.replicas
    options: dict[str, Any] = {
        "ray_actor_options": _actor_options(placement),
        "max_replicas_per_node": placement.max_replicas_per_node,
        # A dead replica is replaced at its next check. A frozen one has to miss three.
        "health_check_period_s": 1,
        "health_check_timeout_s": flow.step_timeout_s / 3,
        "graceful_shutdown_timeout_s": flow.drain_timeout_s,
        "graceful_shutdown_wait_loop_s": 0.5,
        # Serve still gives up a deployment that has never started: see RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT.
        "max_constructor_retry_count": 1_000_000,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    if replicas.min == replicas.max:
        return options | {"num_replicas": replicas.min}
    period = min(max(replicas.upscale_delay_s / 4, 0.25), 10)
    scaling: dict[str, Any] = {
        "min_replicas": replicas.min,
        "max_replicas": replicas.max,
        "target_ongoing_requests": replicas.target,
        "upscale_delay_s": replicas.upscale_delay_s,
        "downscale_delay_s": replicas.downscale_delay_s,
        # Deprecated, but what replaces it is set for a whole cluster.
        "metrics_interval_s": period,
        "look_back_period_s": 4 * period,
        "policy": {"policy_function": policy},
    }
    return options | {"autoscaling_config": scaling}


def bind_pool(family: Family, pool: str, pinning: dict[str, Any]) -> serve.Application:
    own = family.pools[pool].settings
    options = deployment_options(own, family.settings.flow, "ray_omni.cluster.scaling:by_runnable_work")
    options["ray_actor_options"] |= pinning
    if own.replicas.max > 1:
        options["request_router_config"] = {"request_router_class": "ray_omni.cluster.router:LeaseRouter"}
    version = version_of(family, family.pools[pool].stage.name)
    replicas = deployment(StageReplica, pool, own, version, own.max_requests, options)
    return replicas.bind(family.recipe(), family.settings, pool)


def deployment(
    kind: type, name: str, placement: Placement, version: str, calls: int, options: dict[str, Any]
) -> serve.Deployment:
    """`calls` is the most that one replica takes at once."""
    # Serve rounds a surge of 1% up to a whole replica.
    surge = int(rolls(placement, options["ray_actor_options"]))
    declare: Any = serve.deployment(name=name, max_ongoing_requests=calls, max_surge_percent=surge, **options)
    return with_version(declare(kind), version)
