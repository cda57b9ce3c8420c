"""Makes vLLM draw with the torch engine's sampler. vLLM stays greedy, and is left one token to pick."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from ray_omni.engines.base import Generation
from ray_omni.engines.torch.sampler import History, Sampler, bitmask, is_greedy, penalties
from ray_omni.kernels import load_kernels
from ray_omni.pipeline.protocol.request import Sampling


def sampling_params(generation: Generation, context: int) -> SamplingParams:
    # This length leaves out forced tokens, which vLLM takes for part of the prompt.
    extra = {"sampling": generation.sampling, "prompt_length": len(generation.prompt.token_ids)}
    extra["banned"] = generation.banned
    return SamplingParams(
        temperature=0,
        max_tokens=context,
        ignore_eos=True,
        detokenize=False,
        logprobs=generation.logprobs,
        extra_args=extra,
    )


class MaskingScheduler(AsyncScheduler):
    """Hands the workers the stage's masks, by the route that vLLM has for its own grammars."""

    masks: Mapping[str, bytes] = {}
    #: While the driver only collects a step that is under way.
    is_paused = False

    def should_schedule(self) -> bool:
        return not self.is_paused and super().should_schedule()

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        scheduled = scheduler_output.num_scheduled_tokens
        keys = [key for key in self.masks if key in scheduled and not self.requests[key].is_prefill_chunk]
        vocabulary = self.vllm_config.model_config.get_vocab_size()
        return GrammarOutput(keys, bitmask([self.masks[key] for key in keys], vocabulary)) if keys else None


@dataclass(frozen=True)
class _Slot:
    sampling: Sampling
    prompt_length: int
    history: History


class SeededSampler(LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._states = req_states
        # vLLM hands over float32 logits.
        kernels = load_kernels(req_states.device, torch.float32)
        self._sampler = Sampler(kernels, req_states.vocab_size, req_states.max_num_reqs)
        self._idle = _Slot(Sampling(), 0, History(list, 0))
        self._slots = [self._idle] * req_states.max_num_reqs

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._slots[req_idx] = self._idle
        if not sampling_params.extra_args:
            return False
        sampling = sampling_params.extra_args["sampling"]
        prompt_length = sampling_params.extra_args["prompt_length"]
        banned = sampling_params.extra_args["banned"]
        history = History(lambda: self._states.all_token_ids.gpu[req_idx].cpu().numpy(), prompt_length, banned)
        self._slots[req_idx] = _Slot(sampling, prompt_length, history)
        return bool(banned or penalties(sampling)) or not is_greedy(sampling)

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        indices = ctx.idx_mapping_np.tolist()
        lengths = ctx.seq_lens_upper_bound_np[: len(indices)].tolist()  # These are exact, as nothing is speculated.
        # vLLM drops what it draws in the middle of a prefill, so that must not count as output.
        slots = [
            self._slots[index] if length >= self._states.prefill_len.np[index] else self._idle
            for index, length in zip(indices, lengths, strict=True)
        ]
        positions = [length - slot.prompt_length for slot, length in zip(slots, lengths, strict=True)]
        samplings = [slot.sampling for slot in slots]
        histories = [slot.history for slot in slots]
        tokens = self._sampler(logits.contiguous(), samplings, histories, positions)
        return logits.fill_(-torch.inf).scatter_(1, tokens[:, None], 0)
