"""Every operation in plain torch. This is their specification, and serves any device with no kernels of its own.

Activations are contiguous and have the type `Kernels.dtype`. An `add_to` is changed in place, and returned.
"""

import logging
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F

from ray_omni.kernels import sampling
from ray_omni.kernels.operands import BLOCK_SIZE, Batch, Convolution, Draws, Experts, Linear, Mlp, Norm, Snake
from ray_omni.kernels.rounding import format_of, restore_weights, round_inputs, round_weights

logger = logging.getLogger("ray_omni")

Step = Callable[..., tuple[torch.Tensor, ...]]
#: Records a step on these inputs, and returns a function that replays it on whatever they then hold.
Capture = Callable[[Step, tuple], Callable[[], tuple[torch.Tensor, ...]]]


class Kernels:
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        #: Each kernel or graph that is not in use, and why.
        self.fallbacks: dict[str, str] = {}

    @property
    def has_tf32(self) -> bool:
        """Whether torch can be asked to multiply float32 on tensor cores."""
        return self.device.type == "cuda"

    # Setting up.

    def pack(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        gain: torch.Tensor | None = None,
        gated: bool = False,
        quantization: str | None = None,
    ) -> Linear:
        """`weight` is (outputs, inputs), or a stack of those for experts. `gain` scales each output, bias included.

        `gated` says that it is an `Mlp.gate_up`. A `weight` that `round_weights` has made keeps its own quantization.
        """
        weight = round_weights(weight, quantization)
        quantization = format_of(weight)
        if quantization:
            weight = restore_weights(weight)
        if gain is not None:
            weight = weight * gain.float()[:, None]
            bias = None if bias is None else bias * gain.float()
        bias = None if bias is None else bias.to(self.device, self.dtype)
        weight = weight.to(self.dtype).contiguous().to(self.device)
        return Linear(weight, bias, weight.shape[-1], weight.shape[-2], quantization)

    def pack_convolution(
        self, weight: torch.Tensor, bias: torch.Tensor | None, dilation: int = 1, *, takes_long_signals: bool = False
    ) -> Convolution:
        """`weight` is (outputs, taps, channels).

        One that `takes_long_signals` gets hundreds of steps at once, and may give other last bits if they were cut
        differently. That allows a faster method.
        """
        return Convolution(self.pack(weight.flatten(1), bias), weight.shape[1], dilation)

    def keys_and_values(self, cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Views (..., blocks, BLOCK_SIZE, heads, dim) of a cache made as (..., blocks, 2, heads, BLOCK_SIZE, dim)."""
        values, keys = cache.transpose(-3, -2).unbind(-4)
        return keys, values

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def recorder(self) -> Capture | None:
        """How to record a step that calls only these kernels, where doing so is cheap and needs no padding."""
        return None

    def warm_up(self, work: Callable[[], object]) -> None:
        """Kernels that are built on first use run `work`, which calls them as requests will, on random inputs."""

    def report_fallback(self, name: str, error: BaseException) -> None:
        logger.warning("Running without the %s, which failed the check at start: %s", name, error)
        self.fallbacks[name] = f"{type(error).__name__}: {str(error).strip()[:200]}"

    # The operations.

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def embed(self, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Rows of `table` for int64 `ids` (rows,), or their sums for `ids` (rows, n)."""
        rows = F.embedding(ids, table).to(self.dtype)
        return rows if ids.ndim == 1 else rows.sum(1)

    def linear(
        self, x: torch.Tensor, layer: Linear, add_to: torch.Tensor | None = None, *, silu: bool = False
    ) -> torch.Tensor:
        x = round_inputs(x, layer.quantization)
        if add_to is not None and layer.bias is None and not silu:
            add_to.view(-1, layer.outputs).addmm_(x.view(-1, layer.inputs), layer.weight.T)
            return add_to
        y = F.linear(x, layer.weight, layer.bias)
        y = F.silu(y) if silu else y
        return y if add_to is None else add_to.add_(y)

    def convolution(self, x: torch.Tensor, conv: Convolution, add_to: torch.Tensor | None = None) -> torch.Tensor:
        """From (rows, time, channels) to (rows, time - reach, outputs)."""
        if conv.taps == 1:
            return self.linear(x, conv.linear, add_to)
        # It runs as a channels-last 2-D convolution, which libraries run without reordering the signal.
        weight = conv.linear.weight.view(conv.linear.outputs, 1, conv.taps, -1).permute(0, 3, 1, 2)
        y = F.conv2d(x[:, None].permute(0, 3, 1, 2), weight, conv.linear.bias, dilation=(1, conv.dilation))
        y = y.permute(0, 2, 3, 1)[:, 0]
        return y.contiguous() if add_to is None else add_to.add_(y)

    def rms_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], norm.gain, norm.eps).to(x.dtype)

    def layer_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return F.layer_norm(x.float(), x.shape[-1:], norm.gain, norm.bias, norm.eps).to(x.dtype)

    def instance_norm(self, x: torch.Tensor, norm: Norm, padding: int = 0, snake: Snake | None = None) -> torch.Tensor:
        """Normalise each channel of (time, channels) over all its time.

        The result is activated by `snake`, if there is one, and has `padding` zeros on each side.
        """
        assert norm.bias is not None
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
        y = ((x - mean) * (norm.gain * (variance + norm.eps).rsqrt()) + norm.bias).to(x.dtype)
        if snake:
            y = self.snake(y.contiguous()[None], snake)[0]
        return F.pad(y, (0, 0, padding, padding))

    def gelu(self, x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x)

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        rotation: torch.Tensor | None,
        norm: Norm | None,
        cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> torch.Tensor:
        """Norm and rotate the queries and keys of `qkv` (tokens, heads, dim), store keys and values, give the queries.

        `rotation` is float32 (tokens, 2, dim / 2): cosines, then sines.
        """
        kv_heads = cache.shape[2]
        query, key, value = qkv.float().split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if norm:
            query = F.rms_norm(query, query.shape[-1:], norm.gain[0], norm.eps)
            key = F.rms_norm(key, key.shape[-1:], norm.gain[1], norm.eps)
        if rotation is not None:
            query = _rotate(query, rotation)
            key = _rotate(key, rotation)
        for stored, new in zip(self.keys_and_values(cache), (key, value), strict=True):
            stored[slot_mapping // BLOCK_SIZE, slot_mapping % BLOCK_SIZE] = new.to(cache.dtype)
        return query.to(qkv.dtype).contiguous()

    def paged_attention(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        batch: Batch,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Each query (tokens, heads, dim) attends to itself and all before it, or to `window` in all.

        Gives (tokens, heads * dim). Slots that no query attends to may hold anything.

        A `softcap` c turns each scaled score s into c * tanh(s / c).
        `sinks` is float32 (heads,): the score of one more key, whose value is zero.
        """
        outputs = []
        query_spans = pairwise(batch.query_start.tolist())
        for blocks, length, (first, last) in zip(batch.block_table, batch.seq_lens.tolist(), query_spans, strict=True):
            reach = window or length
            past = length - (last - first)
            seen = torch.arange(max(past - reach + 1, 0), length, device=query.device)
            # This is how far back from each query each key lies.
            back = torch.arange(past, length, device=query.device)[:, None] - seen
            keys, values = (x[blocks[seen // BLOCK_SIZE], seen % BLOCK_SIZE] for x in self.keys_and_values(cache))
            q, k, v = (x.transpose(0, 1).float() for x in (query[first:last], keys, values))
            visible = (back >= 0) & (back < reach)
            if softcap is None and sinks is None:
                mixed = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
            else:
                mixed = _attend_by_scores(q * scale, k, v, visible, softcap, sinks)
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs).to(query.dtype)

    def norm_and_project(self, x: torch.Tensor, norm: Norm, layer: Linear) -> torch.Tensor:
        """`rms_norm`, and then `linear`. This and the next three join other operations, which a GPU can fuse."""
        return self.linear(self.rms_norm(x, norm), layer)

    def project_qkv(
        self,
        x: torch.Tensor,
        norm: Norm,
        layer: Linear,
        rotation: torch.Tensor,
        head_norm: Norm | None,
        cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> torch.Tensor:
        """`norm_and_project`, and then `rotate_and_store`."""
        qkv = self.norm_and_project(x, norm, layer).view(x.shape[0], -1, cache.shape[-1])
        return self.rotate_and_store(qkv, rotation, head_norm, cache, slot_mapping)

    def attend_and_project(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        batch: Batch,
        scale: float,
        window: int | None,
        layer: Linear,
        add_to: torch.Tensor,
    ) -> torch.Tensor:
        """`paged_attention`, and then `linear`."""
        return self.linear(self.paged_attention(query, cache, batch, scale, window), layer, add_to)

    def gated_mlp(self, x: torch.Tensor, norm: Norm, mlp: Mlp) -> torch.Tensor:
        """Add to `x` (tokens, width) the MLP of its norm."""
        gate, up = self.linear(self.rms_norm(x, norm), mlp.gate_up).chunk(2, -1)
        return self.linear(F.silu(gate) * up, mlp.down, x)

    def experts(self, x: torch.Tensor, layer: Experts, add_to: torch.Tensor) -> torch.Tensor:
        """Of experts with equal logits, the first is taken."""
        logits = self.linear(x, layer.router).float()
        routed = logits[:, : layer.routed]
        chosen = routed.argsort(descending=True, stable=True)[:, : layer.top_k]
        weights = torch.zeros_like(routed).scatter(1, chosen, routed.softmax(-1).gather(1, chosen))
        if layer.renormalise:
            weights /= weights.sum(-1, keepdim=True)
        weights = torch.cat([weights, logits[:, layer.routed :].sigmoid().repeat(1, layer.shared)], 1)
        mixed = add_to.to(torch.float32, copy=True)
        for expert in weights.any(0).nonzero().flatten().tolist():
            (tokens,) = weights[:, expert].nonzero(as_tuple=True)
            gate, up = _apply_expert(x[tokens], layer.mlp.gate_up, expert).chunk(2, -1)
            mixed[tokens] += weights[tokens, expert, None] * _apply_expert(F.silu(gate) * up, layer.mlp.down, expert)
        return add_to.copy_(mixed)

    def sample(
        self, logits: torch.Tensor, draws: Draws, history: torch.Tensor | None, out: torch.Tensor, stream: int = 0
    ) -> torch.Tensor:
        """Write each row's token to `out`, and count it in `history`. Each `stream` has noise of its own."""
        out.copy_(sampling.draw(sampling.penalise(logits, draws, history), draws, stream))
        if history is not None:
            sampling.count(out, draws, history)
        return out

    def snake(self, x: torch.Tensor, layer: Snake, before: torch.Tensor | None = None) -> torch.Tensor:
        """Activate a signal (rows, time, channels). `before`, whose rows may lie apart, is put in front as it is."""
        y = (x + layer.gain * (layer.frequency * x).sin().square()).to(x.dtype)
        return y if before is None else torch.cat([before, y], 1)

    def smooth_snake(self, x: torch.Tensor, layer: Snake, filters: torch.Tensor) -> torch.Tensor:
        """Snake at twice the rate, between the low-pass `filters`, float32 (2, 12). The signal's ends are held."""

        def filtered(signal: torch.Tensor, taps: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
            shifted = (signal[:, (centres + n).clamp(0, signal.shape[1] - 1)] for n in range(len(taps)))
            return sum(map(torch.mul, shifted, taps.view(-1, 1)))  # type: ignore[return-value]

        up, down = filters
        moments = torch.arange(x.shape[1], device=x.device)
        doubled = torch.stack([filtered(x, up[0::2], moments - 3), filtered(x, up[1::2], moments - 2)], 2)
        return filtered(Kernels.snake(self, doubled.flatten(1, 2), layer), down, 2 * moments - 5).to(x.dtype)


def _apply_expert(x: torch.Tensor, stack: Linear, expert: int) -> torch.Tensor:
    return F.linear(round_inputs(x, stack.quantization), stack.weight[expert])


def _rotate(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    cos, sin = rotation.split(1, 1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _attend_by_scores(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Attention over (heads, tokens, dim) with the options that torch's fused function lacks."""
    group = len(queries) // len(keys)
    scores = queries @ keys.repeat_interleave(group, 0).mT
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = torch.logaddexp(log_total, sinks[:, None, None])
    return (scores - log_total).exp() @ values.repeat_interleave(group, 0)
