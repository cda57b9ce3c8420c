"""Lets the official vLLM wheel, which has only CUDA kernels, run on a CPU.

Attention and the experts are plain torch. The scheduler, the model runner and the models are the ones that
run on a GPU. Only vLLM's own processes import this.
"""

import gc

import torch
import torch.nn.functional as F
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker as GpuWorker

from tests.support import triton_interpreter

triton_interpreter.speed_up()
# vLLM collects garbage several times as it starts and stops, which takes seconds if it must walk all that was imported.
gc.freeze()
gc.unfreeze = lambda: None


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Attention(CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        real, size = slot_mapping >= 0, kv_cache.shape[2]
        slots = slot_mapping[real]
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], -1)[: len(real)][real]

    def forward(self, layer, query, key, value, kv_cache, batch, output, *args, **kwargs):
        if batch is None:
            return output.zero_()
        starts, size = batch.query_start_loc.tolist(), kv_cache.shape[2]
        for row, length in enumerate(batch.seq_lens[: batch.num_reqs].tolist()):
            start, end = starts[row : row + 2]
            # Whole blocks are read and masked, as some GPU kernels do, so a NaN left in one does harm.
            blocks = kv_cache[batch.block_table_tensor[row, : -(-length // size)]]
            keys, values = blocks.transpose(0, 1).flatten(1, 2).chunk(2, -1)
            mask = torch.ones(end - start, keys.shape[1], dtype=torch.bool).tril(length - (end - start))
            queries = query[start:end].transpose(0, 1)
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale, enable_gqa=True)
            output[start:end] = mixed.transpose(0, 1)
        return output


@register_backend(AttentionBackendEnum.CPU_ATTN)
class Backend(CPUAttentionBackend):
    get_impl_cls = staticmethod(lambda: Attention)
    get_builder_cls = staticmethod(lambda: Builder)
    get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [16])


def _pack_experts(weight, out, isa):
    out.copy_(weight)


def _run_experts(out, x, w13, w2, b13, b2, weights, ids, skip, act, isa):
    assert act == "silu" and b13 is None and b2 is None and not skip
    total = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[tokens], w13[expert]).chunk(2, -1)
        share = weights[tokens, choices, None].to(x.dtype)
        total.index_add_(0, tokens, F.linear(F.silu(gate) * up, w2[expert]) * share)
    out.copy_(total)


_library = torch.library.Library("_C", "FRAGMENT")
_library.define("prepack_moe_weight(Tensor weight, Tensor(a!) out, str isa) -> ()")
_library.define(
    "cpu_fused_moe(Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor? b13, Tensor? b2, "
    "Tensor weights, Tensor ids, bool skip, str act, str isa) -> ()"
)
_library.impl("prepack_moe_weight", _pack_experts, "CPU")
_library.impl("cpu_fused_moe", _run_experts, "CPU")


def _count_nans(logits_ptr, logits_stride, num_nans_ptr, vocab_size, BLOCK_SIZE):
    num_nans_ptr.copy_(logits_ptr.isnan().sum(-1))


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        GpuWorker.__init__(self, *args, **kwargs)  # CPUWorker adds only NUMA binding, a compiled op
        self.parallel_config.disable_custom_all_reduce = True
        # Triton's interpreter runs the model runner's other kernels, but has no isnan.
        register_kernels({"vllm.v1.worker.gpu.metrics.logits._num_nans_kernel": _count_nans})


class StaleWorker(Worker):
    """Acts as if decode steps replayed a CUDA graph that had not captured the copy of the hidden states."""

    def execute_model(self, scheduler_output):
        captured = self.get_model().captured
        before = captured.clone()
        output = super().execute_model(scheduler_output)
        if not scheduler_output.scheduled_new_reqs:
            captured.copy_(before)
        return output
