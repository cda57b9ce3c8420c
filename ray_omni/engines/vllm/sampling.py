"""Makes vLLM draw with the torch engine's sampler. vLLM stays greedy, and is left one token to pick."""

from dataclasses import dataclass, field

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from ray_omni.engines.torch.sampler import History, is_greedy, sample
from ray_omni.pipeline.request import Sampling


def sampling_params(sampling: Sampling, prompt_length: int, context: int) -> SamplingParams:
    """`prompt_length` leaves out forced tokens, which vLLM takes for part of the prompt."""
    extra = {"sampling": sampling, "prompt_length": prompt_length}
    return SamplingParams(temperature=0, max_tokens=context, ignore_eos=True, detokenize=False, extra_args=extra)


@dataclass
class _Slot:
    sampling: Sampling = field(default_factory=Sampling)
    prompt_length: int = 0
    history: History = field(default_factory=lambda: History(()))
    #: How many tokens the history covers.
    length: int = 0

    @property
    def penalised(self) -> bool:
        s = self.sampling
        return bool(s.repetition_penalty not in (None, 1) or s.presence_penalty or s.frequency_penalty)


class SeededSampler(LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._token_ids = req_states.all_token_ids
        self._slots = [_Slot() for _ in range(req_states.max_num_reqs)]

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        slot = self._slots[req_idx] = _Slot(**(sampling_params.extra_args or {}))
        return slot.penalised or not is_greedy(slot.sampling)

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        indices = ctx.idx_mapping_np.tolist()
        slots = [self._slots[index] for index in indices]
        lengths = ctx.seq_lens_upper_bound_np[: len(slots)].tolist()  # exact, as nothing is speculated
        if any(slot.penalised for slot in slots):
            for index, slot, length, last in zip(indices, slots, lengths, ctx.input_ids.tolist(), strict=True):
                if slot.penalised and length >= slot.prompt_length:
                    self._catch_up(index, slot, length, last)
        positions = [length - slot.prompt_length for slot, length in zip(slots, lengths, strict=True)]
        tokens = sample(logits, [slot.sampling for slot in slots], [slot.history for slot in slots], positions)
        return logits.fill_(-torch.inf).scatter_(1, tokens[:, None], 0)

    def _catch_up(self, index: int, slot: _Slot, length: int, last: int) -> None:
        if slot.length and length == slot.length + 1:
            slot.history.add(last)
        else:
            token_ids = self._token_ids.gpu[index, :length].tolist()
            slot.history = History(token_ids[: slot.prompt_length], token_ids[slot.prompt_length :])
        slot.length = length
