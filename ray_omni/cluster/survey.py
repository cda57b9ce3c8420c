"""Reads what a Ray cluster has free, and how large its GPUs are."""

import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import click
import ray
from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]
from ray.exceptions import RaySystemError
from ray.serve._private.common import ReplicaID
from ray.serve.context import _get_global_client
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_omni.cluster.devices import cards_and_fault, local_cards
from ray_omni.cluster.nodes import Node

#: By node.
_Holdings = dict[str, Counter[str]]
#: Ray's count of what is free lags behind an actor's end by less than this.
_REPORT_LAG_S = 0.5


def this_machine() -> Node:
    """As the node that Ray would make of it."""
    cards, resources = local_cards(), {"CPU": float(os.cpu_count() or 1)}
    if cards and (manager := ray._private.accelerators.get_accelerator_manager_for_resource("GPU")):
        resources[f"accelerator_type:{manager.get_current_node_accelerator_type()}"] = 1
    return Node("local", resources | {"GPU": len(cards)}, cards)


@contextmanager
def joined_cluster() -> Iterator[bool]:
    """Whether there is a cluster. `serve run` builds the application first, and only then joins one or starts one."""
    if ray.is_initialized():
        yield True
        return
    command = click.get_current_context(silent=True)
    try:
        ray.init(address=(command and command.params.get("address")) or "auto", logging_level=logging.ERROR)
    except ConnectionError:
        yield False
        return
    try:
        yield True
    finally:
        ray.shutdown()


def can_grow() -> bool:
    # KubeRay submits the application before its workers have joined.
    if "RAY_CLUSTER_NAME" in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ:
        return True
    try:
        # Ray has no public way to ask whether an autoscaler is running.
        config = ray._private.state.state.get_cluster_config()
    except RaySystemError:  # Through Ray Client there is no telling.
        return True
    return bool(config) and any(
        group.max_count not in (0, 1) or group.max_count > group.min_count for group in config.node_group_configs
    )


class Survey:
    """Of the cluster that this process has joined."""

    def __init__(self, reads_cards: bool) -> None:
        client = _get_global_client(raise_if_no_controller_running=False)
        applications = client.get_serve_details()["applications"] if client else {}
        self._held = _holdings()
        self._totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        with_gpus = [node for node, totals in self._totals.items() if totals.get("GPU")]
        found = _read_gpus(with_gpus if reads_cards else [])
        self._cards = {node: cards for node, (cards, _) in found.items()}
        self.faults = [f"Node {node[:8]} cannot use its GPUs. {fault}" for node, (_, fault) in found.items() if fault]
        self._free = self._read_free()
        #: The applications that the one being built replaces. None if that is not known, as in `serve.run`.
        self.replaced: list[str] | None = None
        command, context = click.get_current_context(silent=True), ray.get_runtime_context()
        if context.worker.mode == ray.WORKER_MODE and "build_serve_application" in (context.get_task_name() or ""):
            self.replaced = [name for name, own in applications.items() if own["status"] == "DEPLOYING"]
        elif command and {"config_or_import_path", "name"} <= command.params.keys():
            self.replaced = [name for name in applications if name == command.params["name"]]
        self.applications = list(applications)

    def nodes(self, without: Collection[str]) -> list[Node]:
        """What would be free without these applications."""
        nodes = []
        for node, totals in sorted(self._totals.items()):
            back = sum((self._held[name][node] for name in without), Counter[str]())
            free = {key: min(self._free.get(node, {}).get(key, 0) + back[key], total) for key, total in totals.items()}
            # A task takes a CPU only for a moment, so only replicas count.
            free["CPU"] = totals.get("CPU", 0) + back["CPU"] - sum(held[node]["CPU"] for held in self._held.values())
            count, cards = int(totals.get("GPU", 0)), self._cards.get(node, {})
            cards = dict(list(cards.items())[:count])
            if len(cards) < count or free.get("GPU", 0) < count - 1e-6:
                # There is no telling which cards are left.
                cards = dict.fromkeys(map(str, range(count)), min(cards.values(), default=0))
            nodes.append(Node(node, free, cards))
        return nodes

    def _read_free(self) -> dict[str, dict[str, float]]:
        try:
            free = ray._private.state.available_resources_per_node()
        except RaySystemError:
            return self._totals
        is_busy = any(
            free.get(node, {}).get(key, 0) < total - 1e-6
            for node, totals in self._totals.items()
            for key, total in totals.items()
            if key not in ("CPU", "memory", "object_store_memory") and not key.startswith("node:")
        )
        if is_busy:
            time.sleep(_REPORT_LAG_S)
        return ray._private.state.available_resources_per_node() if is_busy else free


def _holdings() -> dict[str, _Holdings]:
    """By application, from Ray's own table, since Serve lists no replica of one that is being built again."""
    held: dict[str, _Holdings] = defaultdict(lambda: defaultdict(Counter))
    with suppress(RaySystemError):  # Through Ray Client.
        table = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
        for actor in map(ActorTableData.FromString, table):
            if ReplicaID.is_full_id_str(actor.name):
                application = ReplicaID.from_full_id_str(actor.name).deployment_id.app_name
                held[application][actor.address.node_id.hex()].update(dict(actor.required_resources))
    return held


def _read_gpus(nodes: list[str]) -> dict[str, tuple[dict[str, int], str | None]]:
    # A worker that has started CUDA could not be shown other devices later, so it ends after one call.
    read = ray.remote(num_cpus=0, max_calls=1)(cards_and_fault)
    calls = [read.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote() for node in nodes]
    return dict(zip(nodes, ray.get(calls), strict=True))
