"""Whisper's encoder and decoder on the kernels, for a full window or a fitted one."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ray_omni.engines.torch.batch import Extent, paged_batch
from ray_omni.engines.torch.blocks import BLOCK_SIZE, blocks_for
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Batch, Linear, Norm
from ray_omni.loading.unread import joined
from ray_omni.models.whisper.window import Window

#: A row with more new tokens than this has a prompt. Without one, steps come in few shapes, which a CPU records.
_FEW_TOKENS = 4


@dataclass
class Row:
    """One window's place in the KV cache, and how much of it is filled."""

    sound_blocks: range
    text_blocks: range
    #: What was last encoded into `sound_blocks`.
    window: Window
    tokens: int = 0


class _NewTokens(NamedTuple):
    """Tokens that a step adds to a row."""

    row: Row
    start: int
    tokens: list[int]


def _single_tokens(spans: Sequence[_NewTokens]) -> list[_NewTokens]:
    """With each token as a sequence of its own, a step's shape depends only on how many tokens it has."""
    return [_NewTokens(row, start + n, [token]) for row, start, tokens in spans for n, token in enumerate(tokens)]


def _norm(kernels: Kernels, module: Any) -> Norm:
    gain, bias = (weight.detach().to(kernels.device, torch.float32) for weight in (module.weight, module.bias))
    return Norm(gain, module.eps, bias)


class _WhisperLayer:
    """What the encoder's and the decoder's layers have in common."""

    def __init__(self, kernels: Kernels, layer: Any, quantization: str | None) -> None:
        attention = layer.self_attn
        self._kernels = kernels
        self._quantization = quantization
        self._dim = attention.head_dim
        self._norm = _norm(kernels, layer.self_attn_layer_norm)
        self._mlp_norm = _norm(kernels, layer.final_layer_norm)
        self._qkv = self._pack(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = self._pack(attention.out_proj)
        self._up = self._pack(layer.fc1)
        self._down = self._pack(layer.fc2)

    def _pack(self, *linears: Any) -> Linear:
        # The keys' projections have no bias.
        biases = [part.weight.new_zeros(part.out_features) if part.bias is None else part.bias for part in linears]
        weight = joined([part.weight for part in linears], self._kernels.device)
        return self._kernels.pack(weight, torch.cat(biases).detach(), quantization=self._quantization)

    def _project(self, x: torch.Tensor, norm: Norm, layer: Linear) -> torch.Tensor:
        """Normalise `x` and project it, to (tokens, heads, dim)."""
        return self._kernels.linear(self._kernels.layer_norm(x, norm), layer).view(len(x), -1, self._dim)

    def _add_mlp(self, x: torch.Tensor) -> None:
        hidden = self._project(x, self._mlp_norm, self._up).flatten(1)
        self._kernels.linear(self._kernels.gelu(hidden), self._down, x)


class _SoundLayer(_WhisperLayer):
    def __call__(self, x: torch.Tensor, log_weights: torch.Tensor | None) -> None:
        query, key, value = self._project(x, self._norm, self._qkv).transpose(0, 1)[None].chunk(3, 1)
        mixed = F.scaled_dot_product_attention(query, key, value, log_weights)[0].transpose(0, 1)
        self._kernels.linear(mixed.flatten(1).contiguous(), self._out, x)
        self._add_mlp(x)


class _TextLayer(_WhisperLayer):
    def __init__(self, kernels: Kernels, layer: Any, quantization: str | None, blocks: int) -> None:
        super().__init__(kernels, layer, quantization)
        cross = layer.encoder_attn
        self._cross_norm = _norm(kernels, layer.encoder_attn_layer_norm)
        self._cross_kv = self._pack(cross.k_proj, cross.v_proj)
        self._cross_query = self._pack(cross.q_proj)
        self._cross_out = self._pack(cross.out_proj)
        self._cache = kernels.empty(blocks, 2, cross.num_heads, BLOCK_SIZE, self._dim)

    def store_sound(self, states: torch.Tensor, blocks: range) -> None:
        """`states` fill whole blocks."""
        made = self._kernels.linear(states, self._cross_kv).view(len(states) // BLOCK_SIZE, BLOCK_SIZE, -1, self._dim)
        for stored, new in zip(self._kernels.keys_and_values(self._cache), made.chunk(2, 2), strict=True):
            stored[blocks.start : blocks.start + len(new)] = new

    def sound_keys(self, row: Row, head: int) -> torch.Tensor:
        keys, _ = self._kernels.keys_and_values(self._cache)
        dense_blocks = row.sound_blocks[: blocks_for(row.window.dense)]
        return keys[dense_blocks.start : dense_blocks.stop, :, head].flatten(0, 1)[: row.window.dense]

    def __call__(self, x: torch.Tensor, text: Batch, sound: Batch, window: int) -> torch.Tensor:
        """Adds to `x` in place. Gives its queries for the sound, (tokens, heads, dim)."""
        kernels = self._kernels
        cache = self._cache
        scale = self._dim**-0.5
        query = kernels.rotate_and_store(self._project(x, self._norm, self._qkv), None, None, cache, text.slot_mapping)
        kernels.linear(kernels.paged_attention(query, cache, text, scale), self._out, x)
        query = self._project(x, self._cross_norm, self._cross_query)
        kernels.linear(kernels.paged_attention(query, cache, sound, scale, window), self._cross_out, x)
        self._add_mlp(x)
        return query


def _alignment_heads(model: Any) -> list[tuple[int, int]]:
    """The layer and the head of each attention head that follows the speech.

    A fine-tuned checkpoint may name none, and a distilled one those of its teacher.
    Then all the heads of the later layers are used.
    """
    layers = model.config.decoder_layers
    named = getattr(model.generation_config, "alignment_heads", None)
    if named and all(layer < layers for layer, _ in named):
        return named
    return list(product(range(layers // 2, layers), range(model.config.decoder_attention_heads)))


class Network:
    """Takes the layers of a transformers model on the host apart as it goes, so that no weight is held twice."""

    def __init__(self, graphs: Graphs, model: Any, rows: int, quantization: str | None) -> None:
        kernels = graphs.kernels
        config = model.config
        encoder = model.model.encoder
        decoder = model.model.decoder
        self.kernels = kernels
        self._encoder = encoder
        self._decoder = decoder
        self.max_positions = config.max_source_positions
        self.max_tokens = config.max_target_positions

        # Each row has blocks of the KV cache for its sound, and then blocks for its text.
        sound_blocks = blocks_for(self.max_positions)
        row_blocks = sound_blocks + blocks_for(self.max_tokens)
        self.rows = []
        for start in range(0, rows * row_blocks, row_blocks):
            blocks = range(start, start + row_blocks)
            self.rows.append(Row(blocks[:sound_blocks], blocks[sound_blocks:], Window.full(self.max_positions)))

        # The encoder's weights stay whole. In int8 a clip takes a seventh less time, but Spanish has more word errors.
        self._encoding = [_SoundLayer(kernels, encoder.layers.pop(0), None) for _ in range(config.encoder_layers)]
        self._decoding = [
            _TextLayer(kernels, decoder.layers.pop(0), quantization, rows * row_blocks)
            for _ in range(config.decoder_layers)
        ]
        is_tied = model.proj_out.weight is decoder.embed_tokens.weight
        model.model.to(kernels.device).eval()
        head = decoder.embed_tokens if is_tied else model.proj_out
        self.head = kernels.pack(head.weight.detach(), quantization=quantization)
        self._alignment_heads = _alignment_heads(model)
        self._alignment_layers = sorted({layer for layer, _ in self._alignment_heads})
        self._norm = _norm(kernels, decoder.layer_norm)
        self._sound_slots = sound_blocks * BLOCK_SIZE
        self.graphs = graphs
        token_counts = [(count,) for count in (graphs.row_buckets if graphs.pads else (40, 3, 1))]
        self._recorded_step = graphs.compile("listener", self._step, token_counts, self._example, kernels_only=True)

    def encode(self, features: torch.Tensor, window: Window, row: Row) -> Generator[None, None, None]:
        """Give the row this sound and no text. The generator pauses after each layer, for other work.

        `features` is (mel bins, frames), with two frames for each of the window's dense positions.
        """
        encoder = self._encoder
        x = features.to(self.kernels.device, self.kernels.dtype)
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(x)))).T
        sampled = window.sampled_positions()
        log_weights = None
        if sampled:
            # The last position saw the zeros that the convolutions pad with. The one before it saw only silence.
            x = torch.cat([x[:-1], x[-2].expand(1 + len(sampled), -1)])
            log_weights = torch.tensor(window.block_weights()).log().repeat_interleave(BLOCK_SIZE)[None].to(x)
        x = (x + encoder.embed_positions.weight[[*range(window.dense), *sampled]]).contiguous()
        for layer in self._encoding:
            layer(x, log_weights)
            yield
        row.window = window
        row.tokens = 0
        states = encoder.layer_norm(torch.cat([x, x[-1:].expand(-len(x) % BLOCK_SIZE, -1)]))
        for reader in self._decoding:
            reader.store_sound(states, row.sound_blocks)

    def decode(self, rows: Sequence[Row], tokens: Sequence[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Add tokens to each row. Gives the state after each row's last one, and that one's queries for `attention`."""
        spans = [_NewTokens(row, row.tokens, new) for row, new in zip(rows, tokens, strict=True)]
        if self.graphs.pads:
            x, *queries = self._replay_padded(_single_tokens(spans))
        elif max(map(len, tokens)) <= _FEW_TOKENS:
            x, *queries = self._recorded_step(*self._inputs(_single_tokens(spans)))
        else:
            x, *queries = self._step(*self._inputs(spans))
        for row, new in zip(rows, tokens, strict=True):
            row.tokens += len(new)
        last = upload([end - 1 for end in accumulate(map(len, tokens))], self.kernels.device)
        by_layer = dict(zip(self._alignment_layers, queries, strict=True))
        aligning = torch.stack([by_layer[layer][:, head] for layer, head in self._alignment_heads], 1)
        return x[last], aligning[last]

    def attention(self, row: Row, queries: Sequence[torch.Tensor], positions: int) -> torch.Tensor:
        """Where the heads that follow the speech look, among the first positions: (heads, queries, positions)."""
        keys = torch.stack([self._decoding[layer].sound_keys(row, head) for layer, head in self._alignment_heads])
        scores = torch.stack(list(queries), 1).float() @ keys[:, :positions].float().mT
        return (scores * keys.shape[-1] ** -0.5).softmax(-1).cpu()

    def _replay_padded(self, singles: Sequence[_NewTokens]) -> Sequence[torch.Tensor]:
        """Compute any number of tokens through the graphs. The last token pads a step, and just repeats its work."""
        most = self.graphs.row_buckets[0]
        steps = []
        for start in range(0, len(singles), most):
            some = list(singles[start : start + most])
            some += some[-1:] * (self.graphs.rows(len(some)) - len(some))
            steps.append(self._recorded_step(*self._inputs(some)))
        return steps[0] if len(steps) == 1 else [torch.cat(parts) for parts in zip(*steps, strict=True)]

    def _step(self, x: torch.Tensor, *batches: Any) -> tuple[torch.Tensor, ...]:
        x = self.kernels.copy(x)
        text = Batch(*batches[:5])
        sound = Batch(*batches[5:])
        queries = [layer(x, text, sound, self._sound_slots) for layer in self._decoding]
        return self.kernels.layer_norm(x, self._norm), *(queries[layer] for layer in self._alignment_layers)

    def _inputs(self, spans: Sequence[_NewTokens]) -> tuple[Any, ...]:
        device = self.kernels.device
        decoder = self._decoder
        text = paged_batch([(row.text_blocks, start, start + len(new)) for row, start, new in spans], device)
        sound = paged_batch([extent for row, _, new in spans for extent in self._sound(row, len(new))], device)
        places = upload([start + n for _, start, new in spans for n in range(len(new))], device)
        x = decoder.embed_tokens(upload([token for span in spans for token in span.tokens], device))
        return x + decoder.embed_positions.weight[places], *text, *sound

    def _sound(self, row: Row, count: int) -> list[Extent]:
        """Shows all of a row's sound to this many tokens, through a kernel that is causal."""
        blocks = [row.sound_blocks[block] for block in row.window.decoder_blocks()]
        if count <= _FEW_TOKENS:  # Each is a sequence of its own, which ends where the sound does.
            return [(blocks, self.max_positions - 1, self.max_positions)] * count
        # To read the keys once for all, a window slides over the blocks in a ring. It takes in the last one's padding.
        return [(2 * blocks, self._sound_slots - 1, self._sound_slots - 1 + count)]

    def _example(self, count: int) -> tuple[Any, ...]:
        row = self.rows[0]
        states = torch.randn(self._sound_slots, len(self._norm.gain)).to(self.kernels.device, self.kernels.dtype)
        for layer in self._decoding:
            layer.store_sound(states, row.sound_blocks)
        spans = [_NewTokens(row, 0, torch.randint(1000, (count,)).tolist())]
        return self._inputs(_single_tokens(spans) if self.graphs.pads or count <= _FEW_TOKENS else spans)
