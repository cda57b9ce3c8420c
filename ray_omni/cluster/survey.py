"""Reads what a Ray cluster has free, and how large its GPUs are."""

import logging
import os
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import click
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_omni.cluster import ray_internals
from ray_omni.cluster.devices import has_bfloat16, local_cards, report_cards
from ray_omni.placement.nodes import EPSILON, Node

#: Ray's count of what is free lags behind an actor's end by less than this.
_REPORT_LAG_S = 0.5


def this_machine() -> Node:
    """This machine, as the node that Ray would make of it."""
    cards = local_cards()
    resources = {"CPU": float(os.cpu_count() or 1), "GPU": float(len(cards))}
    if cards and (kind := ray_internals.accelerator_type()):
        resources[f"accelerator_type:{kind}"] = 1
    return Node("local", resources, cards, has_bfloat16())


@contextmanager
def joined_cluster() -> Iterator[bool]:
    """Join the cluster for the length of the block, if there is one, and say whether there is.

    This is needed because `serve run` builds the application first, and only then joins a cluster or starts one.
    """
    if ray.is_initialized():
        yield True
        return
    try:
        ray.init(address=_command_options().get("address") or "auto", logging_level=logging.ERROR)
    except ConnectionError:
        yield False
        return
    try:
        yield True
    finally:
        ray.shutdown()


def can_grow() -> bool:
    """Whether more nodes may join. On KubeRay they always may, since it submits the application before its workers."""
    is_kuberay = "RAY_CLUSTER_NAME" in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ
    return is_kuberay or ray_internals.may_autoscale()


class Survey:
    """The state of the cluster that this process has joined."""

    def __init__(self, reads_cards: bool) -> None:
        """Reading the cards' sizes starts a process on each node that has any."""
        statuses = ray_internals.application_statuses()
        self.applications = list(statuses)
        #: The applications that the one being built replaces. It is None if that is not known, as in `serve.run`.
        self.replaced = _replaced_applications(statuses)
        #: A sentence for each node that cannot use its GPUs.
        self.faults: list[str] = []
        self._replicas = list(ray_internals.living_replicas())
        self._totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self._cards: dict[str, dict[str, int]] = {}
        self._without_bfloat16: set[str] = set()
        if reads_cards:
            self._read_cards()
        self._free = self._read_free()

    def nodes(self, without: Collection[str]) -> list[Node]:
        """The nodes, with what would be free on each without these applications."""
        return [self._node(node, without) for node in sorted(self._totals)]

    def _node(self, node: str, without: Collection[str]) -> Node:
        released: Counter[str] = Counter()
        kept: Counter[str] = Counter()
        for replica in self._replicas:
            if replica.node == node:
                counter = released if replica.application in without else kept
                counter.update(replica.resources)

        totals = self._totals[node]
        free_now = self._free.get(node, {})
        free = {key: min(free_now.get(key, 0) + released[key], total) for key, total in totals.items()}
        # A task takes a CPU only for a moment, so only replicas count.
        free["CPU"] = totals.get("CPU", 0) - kept["CPU"]

        count = int(totals.get("GPU", 0))
        cards = dict(list(self._cards.get(node, {}).items())[:count])
        if len(cards) < count or free.get("GPU", 0) < count - EPSILON:
            # There is no telling which cards are left, so all are taken to be as small as the smallest.
            cards = dict.fromkeys(map(str, range(count)), min(cards.values(), default=0))
        return Node(node, free, cards, node not in self._without_bfloat16)

    def _read_cards(self) -> None:
        # A worker that has started CUDA could not be shown other devices later, so it ends after one call.
        read = ray.remote(num_cpus=0, max_calls=1)(report_cards)
        calls = {
            node: read.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
            for node, totals in self._totals.items()
            if totals.get("GPU")
        }
        for node, call in calls.items():
            report = ray.get(call)
            self._cards[node] = report.cards
            if report.fault:
                self.faults.append(f"Node {node[:8]} cannot use its GPUs. {report.fault}")
            if not report.has_bfloat16:
                self._without_bfloat16.add(node)

    def _read_free(self) -> dict[str, dict[str, float]]:
        free = ray_internals.free_resources()
        if free is not None and self._has_reservations(free):
            # They may be those of an actor that has just ended.
            time.sleep(_REPORT_LAG_S)
            free = ray_internals.free_resources()
        return self._totals if free is None else free

    def _has_reservations(self, free: Mapping[str, Mapping[str, float]]) -> bool:
        """Whether any GPU or custom resource is in use."""
        for node, totals in self._totals.items():
            for key, total in totals.items():
                is_built_in = key in ("CPU", "memory", "object_store_memory") or key.startswith("node:")
                if not is_built_in and free.get(node, {}).get(key, 0) < total - EPSILON:
                    return True
        return False


def _replaced_applications(statuses: Mapping[str, str]) -> list[str] | None:
    if ray_internals.is_building_for_the_controller():
        return [name for name, status in statuses.items() if status == "DEPLOYING"]
    options = _command_options()
    if "config_or_import_path" in options and "name" in options:  # This is `serve run`.
        return [name for name in statuses if name == options["name"]]
    return None


def _command_options() -> Mapping[str, str | None]:
    """The options of the `serve` command that is building the application, if one is."""
    command = click.get_current_context(silent=True)
    return command.params if command else {}
