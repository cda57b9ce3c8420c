"""Every use of Ray's private API. Each is here because Ray has no public way to do it.

Check this file whenever Ray's minor version is raised.
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray._private import accelerators, ray_constants, state
from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]
from ray.exceptions import RaySystemError
from ray.serve import Deployment
from ray.serve._private.common import ReplicaID
from ray.serve._private.config import DeploymentConfig
from ray.serve.context import _get_global_client

# Starting and joining a cluster.


def launch_options(metrics_port: int | None) -> dict[str, Any]:
    """The options of `ray.init` for a cluster that has no dashboard process.

    Even with the dashboard off, Ray starts that process, which asks cloud metadata addresses where it runs. Given a
    port that cannot exist, Ray logs an error and goes on without it. This function also hides that error.
    """
    logging.getLogger("ray._private.services").addFilter(lambda record: not isinstance(record.msg, OverflowError))
    return {"include_dashboard": False, "dashboard_port": -1, "_metrics_export_port": metrics_port}


def keep_loopback_address() -> None:
    """Stop `ray.init` from swapping a loopback address for a public one. Ray reads the variable for this at import."""
    ray_constants.ENABLE_RAY_CLUSTER = False


# What a cluster has, and what is using it.


def accelerator_type() -> str | None:
    """The kind of GPU that Ray would say this machine has, such as "L4"."""
    manager = accelerators.get_accelerator_manager_for_resource("GPU")
    return manager.get_current_node_accelerator_type() if manager else None


def free_resources() -> dict[str, dict[str, float]] | None:
    """What each node has free, by its id. It is None through Ray Client, which cannot ask."""
    try:
        return state.available_resources_per_node()
    except RaySystemError:
        return None


def may_autoscale() -> bool:
    """Whether an autoscaler can add nodes. Ray Client cannot ask, so through it the answer is yes."""
    try:
        config = state.state.get_cluster_config()
    except RaySystemError:
        return True
    groups = config.node_group_configs if config else ()
    return any(group.max_count not in (0, 1) or group.max_count > group.min_count for group in groups)


class LivingReplica(NamedTuple):
    application: str
    node: str
    resources: dict[str, float]


def living_replicas() -> Iterator[LivingReplica]:
    """This reads Ray's table of actors, since Serve lists no replica of an application that is being built again."""
    try:
        table = state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    except RaySystemError:  # Ray Client cannot ask.
        return
    for actor in map(ActorTableData.FromString, table):
        if ReplicaID.is_full_id_str(actor.name):
            application = ReplicaID.from_full_id_str(actor.name).deployment_id.app_name
            yield LivingReplica(application, actor.address.node_id.hex(), dict(actor.required_resources))


def application_statuses() -> dict[str, str]:
    """The status of each Serve application, by name. Unlike `serve.status`, this does not start Serve."""
    client = _get_global_client(raise_if_no_controller_running=False)
    applications = client.get_serve_details()["applications"] if client else {}
    return {name: application["status"] for name, application in applications.items()}


def is_building_for_the_controller() -> bool:
    """Whether this is the task in which Serve's controller builds an application from a config file."""
    context = ray.get_runtime_context()
    return context.worker.mode == ray.WORKER_MODE and "build_serve_application" in (context.get_task_name() or "")


# Replicas and deployments.


def replica_names(application: str, deployment: str) -> list[str]:
    """The actor names of a deployment's living replicas, whether they are starting, serving or draining."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    names = [actor["name"] for actor in actors if actor["namespace"] == "serve"]
    return sorted(name for name in names if f"::{application}#{deployment}#" in name)


def socket_folder() -> Path:
    """Where this node's Ray processes keep their Unix sockets."""
    return Path(ray._private.worker.global_worker.node.raylet_socket_name).parent


def function_caller(name: str) -> Any:
    """An actor method that runs any function in this replica, with the replica's actor as its first argument."""
    return ray.get_actor(name, "serve").__ray_call__


def is_draining(actor: Any) -> bool:
    """Whether Serve has begun to stop a replica. Run it there, through `function_caller`."""
    return actor._replica_impl._shutting_down


def with_version(deployment: Deployment, version: str) -> Deployment:
    """Serve's own version is random, or a digest of all the application's `args`. Either restarts every replica."""
    config = deployment._deployment_config
    fixed = _FixedVersion.model_construct(config.model_fields_set, **dict(config) | {"version": version})
    return Deployment(deployment.name, fixed, deployment._replica_config, _internal=True)


class _FixedVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)
