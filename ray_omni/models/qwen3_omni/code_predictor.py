"""Qwen3-Omni's code predictor: the other codes of each frame, for a whole batch, as one fixed-shape step."""

import secrets
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ray_omni.engines.torch.attention import additive_mask, attend
from ray_omni.engines.torch.decoder import FusedDecoder
from ray_omni.engines.torch.graphs import Graphs, pad_rows
from ray_omni.engines.torch.linear import projection
from ray_omni.engines.torch.sampler import Draws, is_greedy, pick, plan_draws
from ray_omni.pipeline.request import Sampling

_TOP_K, _TOP_P = 50, 0.8
#: Spreads one draw id into a different one for each code of the frame.
_GROUP_STRIDE = 0x9E3779B97F4A7


@lru_cache(maxsize=1024)
def predictor_sampling(greedy: bool, seed: int | None) -> Sampling:
    """The published settings, unless the talker is greedy."""
    return Sampling(temperature=0 if greedy else 1, top_k=_TOP_K, top_p=_TOP_P, seed=seed)


def group_draws(draw_ids: torch.Tensor, group: int) -> torch.Tensor:
    return draw_ids + group * _GROUP_STRIDE


class CodePredictor:
    def __init__(self, model: Any, first_table: nn.Embedding, graphs: Graphs) -> None:
        self._decoder = FusedDecoder(model.model)
        self._heads = [projection(head) for head in model.lm_head]
        self._vocabulary = model.config.vocab_size
        self._graphs = graphs
        device = self._decoder.device
        # One table for all groups, each followed by a row of zeros that stands for "no code".
        tables = [F.pad(table.weight, (0, 0, 0, 1)) for table in (first_table, *model.model.codec_embedding)]
        self._table = torch.cat(tables)
        self._tables = self._table.split([len(table) for table in tables])
        self._offsets = torch.tensor([0, *(len(table) for table in tables[:-1])], device=device).cumsum(0)
        cos, sin = self._decoder.rotation(torch.arange(len(tables), device=device)[None])
        self._opening_rotation = cos[:2], sin[:2]
        self._rotations = list(zip(cos.split(1), sin.split(1), strict=True))
        self._opening_mask = additive_mask(torch.ones(1, 2, 2, device=device).tril().bool(), self._decoder.dtype)
        self._step = graphs.compile("code predictor", self.step, product(graphs.row_buckets, (1, _TOP_K)), self.example)

    def lone_code(self, code: int) -> list[int]:
        """A frame with a first code and no others."""
        return [code] + [self._vocabulary] * len(self._heads)

    def embed(self, frames: torch.Tensor) -> torch.Tensor:
        return F.embedding(frames + self._offsets, self._table).sum(1)

    def __call__(
        self, hidden: torch.Tensor, first: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
    ) -> torch.Tensor:
        own = [predictor_sampling(is_greedy(sampling), sampling.seed) for sampling in samplings]
        draws, ranked = plan_draws(own, positions, self._vocabulary, hidden.device)
        rows = self._graphs.rows(len(own))
        return self._step(ranked, *(pad_rows(part, rows) for part in (hidden, first, *draws)))[0][: len(own)]

    def step(self, ranked: int, hidden: torch.Tensor, first: torch.Tensor, *plan: torch.Tensor) -> tuple[torch.Tensor]:
        draws, rows = Draws(*plan), hidden.shape[0]
        layers, heads, dim = self._decoder.kv_shape
        cache = hidden.new_empty(layers, rows, len(self._tables), 2 * heads, dim).unbind()
        codes = [first]

        def remember(
            layer: int, query: torch.Tensor, kv: torch.Tensor, scale: float, window: int | None = None
        ) -> torch.Tensor:
            known = cache[layer][:, : len(codes) + 1]
            if len(codes) == 1:
                known.copy_(kv.unflatten(0, (rows, 2)))
                return attend(query, known, self._opening_mask, scale)
            known[:, -1] = kv
            return attend(query, known, None, scale)

        x = torch.stack([hidden, self._tables[0].index_select(0, first)], 1).flatten(0, 1)
        cos, sin = (part.repeat(rows, 1, 1) for part in self._opening_rotation)
        state = self._decoder.run(x, (cos, sin), remember)[0][1::2]
        for group, head in enumerate(self._heads, start=1):
            if group > 1:
                x = self._tables[group - 1].index_select(0, codes[-1])
                state = self._decoder.run(x, self._rotations[group], remember)[0]
            own = draws if ranked == 1 else draws._replace(ids=group_draws(draws.ids, group))
            codes.append(pick(head(state).float(), own, ranked))
        return (torch.stack(codes, 1),)

    def example(self, rows: int, ranked: int) -> tuple[Any, ...]:
        device = self._decoder.device
        samplings = [predictor_sampling(ranked == 1, secrets.randbits(32)) for _ in range(rows)]
        draws, _ = plan_draws(samplings, range(rows), self._vocabulary, device)
        hidden = torch.randn(rows, self._decoder.width, device=device, dtype=self._decoder.dtype)
        return ranked, hidden, torch.randint(self._vocabulary, (rows,), device=device), *draws
