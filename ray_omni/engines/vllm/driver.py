"""Drives vLLM's engine core one step at a time, and keeps what vLLM does not: hidden states and stalls.

The hidden states of every computed position are kept on the device, by KV slot. They thus live exactly as long as the
keys and values beside them, and whatever vLLM finds in its prefix cache has its hidden states too.
"""

import logging
import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from ray_omni.common.errors import NumericalError, OmniError
from ray_omni.engines.base import Generation, Output, Prefilled
from ray_omni.engines.vllm import connector
from ray_omni.engines.vllm.request_checks import RequestChecks
from ray_omni.engines.vllm.sampling import sampling_params

logger = logging.getLogger(__name__)

_COUNTS = ("computed_tokens", "cached_tokens", "preemptions", "steps_ahead", "hidden_states_read")


def _typed(error: Exception) -> OmniError:
    if isinstance(error, OmniError):
        return error
    logger.error("A request could not be given to vLLM", exc_info=error)
    return OmniError("The thinker could not take the request.")


@dataclass(eq=False)
class _Sequence:
    generation: Generation
    #: The prompt and the answer so far.
    token_ids: list[int]
    #: vLLM's `Request`. None until it is submitted, and again whenever it is taken back.
    request: Any = None
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    #: The hidden states of the positions below this have been sent.
    sent: int = 0
    #: The shortest prefix hit of any of its admissions. After a preemption, it also finds the blocks that it wrote.
    cached: int | None = None

    @property
    def can_run_ahead(self) -> bool:
        """Whether it is decoding, and nothing that its next step needs depends on its last token."""
        own = self.generation
        return self.is_decoding and not (own.is_masked or own.prompt.captures_answer or own.prefill_only)

    @property
    def is_decoding(self) -> bool:
        request = self.request
        return request is not None and request.status == RequestStatus.RUNNING and not request.is_prefill_chunk


class CoreDriver:
    def __init__(self, core: EngineCore, captured: bool, takes_media: bool) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._connector: connector.KvConnector = core.scheduler.get_kv_connector()
        self._cache = core.scheduler.kv_cache_manager
        self._model = core.vllm_config.model_config
        self._size: int = core.vllm_config.cache_config.block_size
        self._blocks: int = core.vllm_config.cache_config.num_gpu_blocks
        self._captures = captured
        self._checks = RequestChecks(self._model, self._scheduler, captured, takes_media)
        if captured:
            core.collective_rpc(connector.attach_capture, args=(self._blocks * self._size,))
        self._connector.follow = self._follow
        #: For each step whose results have not been read, how many positions each request computes in it.
        self._launched: deque[dict[str, int]] = deque()
        self._sequences: dict[str, _Sequence] = {}
        #: Changes after a NaN, so that no media embedding from before it is used again.
        self._salt = 0
        self.context: int = self._model.max_model_len
        self.counts: Counter[str] = Counter()

    def add(self, generation: Generation) -> None:
        self._sequences[generation.key] = _Sequence(generation, [*generation.prompt.token_ids, *generation.forced])

    def remove(self, key: str) -> None:
        if sequence := self._sequences.pop(key, None):
            self._withdraw(sequence)
        if self._launched and not self._sequences:
            self._collect()

    def stats(self) -> dict[str, int]:
        total = self._blocks - 1  # vLLM reserves one block.
        counts = {name: self.counts[name] for name in _COUNTS}
        free = self._cache.block_pool.get_num_free_blocks()
        return {"kv_blocks_used": total - free, "kv_blocks_total": total, **counts}

    def close(self) -> None:
        self._core.shutdown()

    def step(self, runnable: Sequence[str], masks: Mapping[str, bytes] | None = None) -> list[Output]:
        """While all requests decode freely, the device gets its next step before the host waits for this one."""
        wanted = set(runnable)
        is_steady = not masks and all(key in wanted and own.can_run_ahead for key, own in self._sequences.items())
        if self._launched and not is_steady:
            return self._collect()
        self._scheduler.masks = masks or {}
        outputs = []
        for key in runnable:
            if (sequence := self._sequences.get(key)) and sequence.request is None:
                try:
                    self._submit(sequence)
                except Exception as error:
                    outputs.append(Output(key, error=_typed(error)))
                    self.remove(key)
        self._hold_stalled(wanted)
        if not any(key in self._sequences for key in runnable):
            return outputs
        results, _ = self._core.step_fn()
        # The first call may only launch a step. A second launches the next one, and waits for the first.
        if results is None and is_steady:
            results, _ = self._core.step_fn()
        if len(self._launched) > 1:
            self.counts["steps_ahead"] += 1
        return outputs + (self._collect() if results is None else self._read(results))

    def _collect(self) -> list[Output]:
        """Wait for the step that is under way, and launch no other."""
        self._scheduler.is_paused = True
        results, _ = self._core.step_fn()
        self._scheduler.is_paused = False
        return self._read(results or {})

    def _read(self, results: Mapping[int, Any]) -> list[Output]:
        sampled = {output.request_id: output for result in results.values() for output in result.outputs}
        counts = self._launched.popleft() if self._launched else {}
        # A request may have been removed since the step was launched.
        keys = [key for key in dict.fromkeys([*counts, *sampled]) if key in self._sequences]
        self.counts["computed_tokens"] += sum(counts.get(key, 0) for key in keys)
        # Reporting may let go of a request's blocks, so all the hidden states are read first.
        hidden_states = self._new_hidden_states(keys)
        return [self._report(key, sampled.get(key), hidden_states.get(key)) for key in keys]

    def _new_hidden_states(self, keys: Sequence[str]) -> dict[str, torch.Tensor]:
        """The hidden states that each request wants and has not had, read in one call."""
        slots = {key: self._unsent_slots(self._sequences[key]) for key in keys}
        slots = {key: own for key, own in slots.items() if len(own)}
        if not slots:
            return {}
        states = self._read_hidden_states(torch.cat(list(slots.values())))
        sizes = [len(own) for own in slots.values()]
        return dict(zip(slots, states.split(sizes), strict=True))

    def _submit(self, sequence: _Sequence) -> None:
        generation = sequence.generation
        self._checks.check(generation, sequence.token_ids)
        features = self._checks.media_features(generation, self._salt)
        if generation.prefilled is not None:
            self._connector.offers[generation.key] = generation.prefilled
        sequence.request = Request(
            generation.key,
            sequence.token_ids,
            sampling_params(generation, self.context),
            pooling_params=None,
            mm_features=features,
            block_hasher=self._core.request_block_hasher,
        )
        self._core.add_request(sequence.request)

    def _withdraw(self, sequence: _Sequence) -> None:
        """Free its blocks, which stay in the prefix cache. It is submitted again when it next runs."""
        if sequence.request is not None:
            self._core.abort_requests([sequence.generation.key])
        self._connector.offers.pop(sequence.generation.key, None)
        sequence.request = None
        sequence.blocks = []
        sequence.computed = 0

    def _hold_stalled(self, runnable: set[str]) -> None:
        """A stalled request keeps its place in vLLM only while no other request could want it."""
        moving: list[_Sequence] = []
        stalled: list[_Sequence] = []
        for key, sequence in self._sequences.items():
            if sequence.request is None:
                continue
            (moving if key in runnable else stalled).append(sequence)
            # The scheduler passes over a running request until this step. The coming one is `current_step + 1`.
            wait = 0 if key in runnable else 2
            sequence.request.next_decode_eligible_step = self._scheduler.current_step + wait
        if not stalled:
            return

        blocks_wanted = sum(math.ceil(len(own.token_ids) / self._size) - len(own.blocks) for own in moving)
        spare_places = self._scheduler.max_num_running_reqs - len(moving)
        for index, sequence in reversed(list(enumerate(stalled))):
            lacks_blocks = blocks_wanted > self._cache.block_pool.get_num_free_blocks()
            is_in_the_way = bool(moving) and (index >= spare_places or lacks_blocks)
            # One that is still in its prompt may hold room in the encoder cache as well, so it always goes.
            if is_in_the_way or not sequence.is_decoding:
                if sequence.blocks:
                    self.counts["preemptions"] += 1
                self._withdraw(sequence)

    def _follow(self, scheduled: SchedulerOutput) -> dict[str, torch.Tensor]:
        """Note what a step that is about to run does to each request. Gives the slots whose hidden states to keep."""
        for key in scheduled.preempted_req_ids or ():
            self.counts["preemptions"] += 1
            self._sequences[key].blocks = []
        for new in scheduled.scheduled_new_reqs:  # These are new, or back after a preemption.
            sequence = self._sequences[new.req_id]
            loaded = self._connector.loaded.pop(new.req_id, range(0))
            sequence.blocks = list(new.block_ids[0])
            sequence.computed = new.num_computed_tokens
            hit = new.num_computed_tokens - len(loaded)
            self.counts["cached_tokens"] += hit
            sequence.cached = hit if sequence.cached is None else min(sequence.cached, hit)
            # After a preemption the prompt is computed here, which only a prompt with no media is sure to fit.
            if not sequence.generation.prompt.media:
                sequence.generation.prefilled = None
                self._connector.offers.pop(new.req_id, None)
        running = scheduled.scheduled_cached_reqs
        for key, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            self._sequences[key].blocks += blocks[0] if blocks else []
        places = {}
        for key, count in scheduled.num_scheduled_tokens.items():
            sequence = self._sequences[key]
            if self._captures:
                places[key] = self._slots(sequence, range(sequence.computed, sequence.computed + count))
            sequence.computed += count
        self._launched.append(dict(scheduled.num_scheduled_tokens))
        return places

    def _report(self, key: str, result: EngineCoreOutput | None, hidden_states: torch.Tensor | None) -> Output:
        sequence = self._sequences[key]
        prefill_only = sequence.generation.prefill_only
        if sequence.request.num_nans_in_logits:
            self._scrub(sequence)
            output = Output(key, error=NumericalError("The thinker's scores are not finite."))
        elif result is None:  # It is still in its prompt.
            return Output(key, hidden_states=hidden_states)
        elif not result.new_token_ids:
            output = Output(key, error=OmniError("vLLM refused the request."))
        elif prefill_only:
            output = Output(key, prefilled=self._export(sequence), cached_tokens=sequence.cached or 0)
        else:
            output = Output(key, result.new_token_ids[0], hidden_states, cached_tokens=sequence.cached or 0)
            if (count := sequence.generation.logprobs) is not None:
                tokens, values = (rows[0][: count + 1].tolist() for rows in result.new_logprobs[:2])
                output.logprobs = list(zip(tokens, values, strict=True))
            sequence.token_ids += result.new_token_ids
            if result.finished:  # The context is full.
                self._withdraw(sequence)
            return output
        self.remove(key)
        return output

    def _slots(self, sequence: _Sequence, positions: list[int] | range) -> torch.Tensor:
        return connector.slots(sequence.blocks, self._size, positions)

    def _unsent_slots(self, sequence: _Sequence) -> torch.Tensor:
        """The slots of the hidden states that the request wants and has not had. They count as sent from now on."""
        prompt = sequence.generation.prompt
        start = sequence.sent
        end = sequence.computed
        if not self._captures or sequence.generation.prefill_only or end <= start:
            return self._slots(sequence, [])
        sequence.sent = end
        wanted = prompt.captured_positions
        positions = wanted[bisect_left(wanted, start) : bisect_left(wanted, end)]
        if prompt.captures_answer:
            positions += range(max(start, len(prompt.token_ids)), end)
        return self._slots(sequence, positions)

    def _read_hidden_states(self, places: torch.Tensor) -> torch.Tensor:
        self.counts["hidden_states_read"] += len(places)
        return self._core.collective_rpc(connector.read_hidden_states, args=(places,))[0]

    def _export(self, sequence: _Sequence) -> Prefilled:
        places = self._slots(sequence, range(len(sequence.generation.prompt.token_ids) - 1))
        shards = self._core.collective_rpc(connector.read_kv, args=(places,))
        # With more workers than KV heads, neighbours hold the same head.
        shards = shards[:: max(len(shards) // self._model.get_total_num_kv_heads(), 1)]
        prefilled = {"kv": shards[0] if len(shards) == 1 else torch.cat(shards, 2)}
        return prefilled | ({"hidden_states": self._read_hidden_states(places)} if self._captures else {})

    def _scrub(self, sequence: _Sequence) -> None:
        """Clear a request's NaNs, which could reach others by a cache hit, or in a kernel that masks unused slots."""
        self._salt += 1
        self._cache.evict_blocks(set(sequence.blocks) - {0})
        held = set(self._cache.get_block_ids(sequence.generation.key)[0])

        def is_unshared(block: int) -> bool:
            own_references = 1 if block in held else 0
            return self._cache.block_pool.blocks[block].ref_cnt == own_references

        own = list(filter(is_unshared, sequence.blocks))
        places = connector.slots(own, self._size, range(len(own) * self._size))
        self._core.collective_rpc(connector.clear_kv, args=(places,))
