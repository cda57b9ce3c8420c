"""A vLLM KV connector: it loads prefilled prompts into the cache, and keeps each position's hidden state.

vLLM makes one instance beside its scheduler, which the driver talks to, and one in each worker. Outside the
cache, keys and values are (layers, tokens, all KV heads, 2 x head size), whatever the block size and the
number of workers. The functions at the end run in every worker, through `collective_rpc`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.v1.core.sched.output import SchedulerOutput

from ray_omni.engines.base import Prefilled
from ray_omni.engines.torch.transfer import move


def slots(blocks: list[int], size: int, positions: list[int] | range) -> torch.Tensor:
    """Where a sequence's positions are in the cache, given its blocks of `size` slots."""
    return torch.tensor([blocks[at // size] * size + at % size for at in positions], dtype=torch.long)


@dataclass
class Transfers(KVConnectorMetadata):
    #: Slots, and what a prefill pool computed for them.
    loads: list[tuple[torch.Tensor, Prefilled]]
    #: By request, the slots of the positions that this step computes. Empty if no hidden states are kept.
    computed: dict[str, torch.Tensor]


class KvConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.config = vllm_config

        # These are used beside the scheduler.
        #: By request, what a prefill pool has computed and the workers are to load.
        self.offers: dict[str, Prefilled] = {}
        #: By request, the positions that came from its offer and not from the prefix cache.
        self.loaded: dict[str, range] = {}
        #: The driver sets this. It is told of each step, and gives `Transfers.computed`.
        self.follow: Callable[[SchedulerOutput], dict[str, torch.Tensor]] = lambda scheduled: {}
        self._loads: list[tuple[torch.Tensor, Prefilled]] = []

        # These are used in a worker.
        self.caches: list[torch.Tensor] = []
        #: The last batch's hidden states.
        self.captured: torch.Tensor | None = None
        #: The hidden state of every position, by slot.
        self.hidden_states = torch.empty(0)
        self._places: list[torch.Tensor] = []

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        offer = self.offers.get(request.request_id)
        offered = 0 if offer is None else offer["kv"].shape[1]
        is_asynchronous = False
        return max(offered - num_computed_tokens, 0), is_asynchronous

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            offer = self.offers[request.request_id]
            span = range(offer["kv"].shape[1])[-num_external_tokens:]
            self.loaded[request.request_id] = span
            places = slots(blocks.get_block_ids()[0], self.config.cache_config.block_size, span)
            parts = {"kv": offer["kv"][:, span.start :].contiguous()}
            if "hidden_states" in offer:
                parts["hidden_states"] = offer["hidden_states"][span.start :].contiguous()
            self._loads.append((places, parts))

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Transfers:
        loads = self._loads
        self._loads = []
        return Transfers(loads, self.follow(scheduler_output))

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Each is (blocks, heads, block size, values), however its strides lay it out."""
        self.caches = [kv_caches[name] for name in sorted(kv_caches)]

    def start_load_kv(self, forward_context: Any, **batch: Any) -> None:
        """vLLM calls this once a step: before the forward pass if there is anything to load."""
        transfers = self._get_connector_metadata()
        self._places = [transfers.computed[key] for key in batch["request_ids"]] if transfers.computed else []
        for places, prefilled in transfers.loads:
            blocks, offsets = self.locate(places)
            values = prefilled["kv"]
            # This is the first of the KV heads that this worker holds.
            first = get_tensor_model_parallel_rank() * values.shape[2] // self.config.parallel_config.world_size
            for cache, layer in zip(self.caches, values, strict=True):
                cache[blocks, :, offsets] = layer[:, first : first + cache.shape[1]].to(cache.device)
            if self.captured is not None:
                self.hidden_states[places.to(blocks.device)] = prefilled["hidden_states"].to(blocks.device)

    def build_connector_worker_meta(self) -> None:
        """vLLM calls this after each forward pass. Nothing here makes the host wait for the device."""
        places = self._places
        self._places = []
        if self.captured is not None and places:
            computed = move(torch.cat(places), self.captured.device)
            self.hidden_states.index_copy_(0, computed, self.captured[: len(computed)])

    def locate(self, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A kernel's blocks may be smaller than the scheduler's. Slot numbers are the same in both."""
        places = places.to(self.caches[0].device)
        size = self.caches[0].shape[2]
        return places // size, places % size

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads are done before the pass starts."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """The driver reads the cache between steps."""

    def wait_for_save(self) -> None:
        """The driver reads the cache between steps."""


def attach_capture(worker: Any, slot_count: int) -> None:
    if get_tensor_model_parallel_rank() == 0:  # Every worker has the same hidden states.
        connector = get_kv_transfer_group()
        captured = worker.get_model().captured
        connector.captured = captured
        connector.hidden_states = captured.new_empty(slot_count, captured.shape[1])


def read_hidden_states(worker: Any, places: torch.Tensor) -> torch.Tensor | None:
    connector = get_kv_transfer_group()
    return None if connector.captured is None else connector.hidden_states[places.to(connector.captured.device)].cpu()


def record_eagerly(worker: Any, on: bool) -> list[torch.Tensor] | None:
    model = worker.get_model()
    recorded = model.recorded
    model.recorded = [] if on else None
    return recorded


def is_portable(worker: Any) -> bool:
    """Whether the cache holds every position's keys and values, in the layout that we send."""
    described = worker.model_config
    parallel = worker.parallel_config
    expected = (described.get_num_kv_heads(parallel), 2 * described.get_head_size())
    caches = get_kv_transfer_group().caches
    return (
        described.get_sliding_window() is None
        and len(caches) == described.get_num_layers(parallel)
        and all(cache.shape[1::2] == expected and cache.dtype == described.dtype for cache in caches)
    )


def read_kv(worker: Any, places: torch.Tensor) -> torch.Tensor:
    connector = get_kv_transfer_group()
    blocks, offsets = connector.locate(places)
    # This copies a layer at a time, because the device has little memory to spare.
    return torch.stack([cache[blocks, :, offsets].cpu() for cache in connector.caches])


@torch.inference_mode()
def clear_kv(worker: Any, places: torch.Tensor) -> None:
    connector = get_kv_transfer_group()
    blocks, offsets = connector.locate(places)
    for cache in connector.caches:
        cache[blocks, :, offsets] = 0
