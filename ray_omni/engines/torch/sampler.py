"""Batched sampling whose draws depend only on the seed, the position and the token. The kernels do the drawing."""

import hashlib
import math
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
import torch
from cachetools import LRUCache

from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import BANNED, IN_PROMPT, OUTPUT, Draws
from ray_omni.pipeline.protocol.request import Sampling

#: Below this, dividing by the temperature could overflow, and the draw is greedy in all but name.
_COLDEST = 1e-5
_NO_PENALTIES = (1, 0, 0)
_serials = count()


def is_greedy(sampling: Sampling) -> bool:
    return (sampling.temperature or 0) < _COLDEST


def penalties(sampling: Sampling) -> tuple[float, float, float] | None:
    given = (sampling.repetition_penalty or 1, sampling.presence_penalty or 0, sampling.frequency_penalty or 0)
    return None if given == _NO_PENALTIES else given


def draw_id(seed: int | None, position: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{position}".encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def plan_draws(
    samplings: Sequence[Sampling],
    positions: Sequence[int],
    vocabulary: int,
    device: torch.device,
    history_rows: Sequence[int] | None = None,
) -> Draws:
    """The kernel's settings for each row. `history_rows` says where each row's history is, or -1 if it has none."""
    reals: list[tuple[float, ...]] = []
    integers: list[tuple[int, ...]] = []
    rows = history_rows or [-1] * len(samplings)
    for sampling, position, row in zip(samplings, positions, rows, strict=True):
        own_penalties = penalties(sampling) or _NO_PENALTIES
        if is_greedy(sampling):
            # A greedy draw is one from the top 1, for which the temperature and the seed do not matter.
            reals.append((1, 1, *own_penalties))
            integers.append((1, 0, row))
            continue
        top_p = 1 if sampling.top_p is None else sampling.top_p
        top_k = min(sampling.top_k, vocabulary) if sampling.top_k and sampling.top_k > 0 else vocabulary
        reals.append((sampling.temperature or 1, top_p, *own_penalties))
        integers.append((top_k, draw_id(sampling.seed, position), row))
    return Draws(upload(reals, device, np.float32), upload(integers, device))


def bitmask(masks: Sequence[bytes], vocabulary: int) -> np.ndarray:
    """The masks as int32 rows that just cover the vocabulary."""
    words = math.ceil(vocabulary / 32)
    rows = [mask[: 4 * words].ljust(4 * words, b"\0") for mask in masks]
    return np.frombuffer(bytearray().join(rows), "<i4").reshape(-1, words)


def apply_masks(logits: torch.Tensor, masks: Sequence[bytes | None]) -> None:
    vocabulary = logits.shape[1]
    device = logits.device
    words = bitmask([mask or b"\xff" * (vocabulary // 8 + 1) for mask in masks], vocabulary)
    # A device gets the bits, which are an eighth of the copy. NumPy unpacks them faster than torch's CPU kernels.
    if device.type == "cpu":
        allowed = torch.from_numpy(np.unpackbits(words.view(np.uint8), axis=1, bitorder="little"))
    else:
        allowed = (upload(words, device, np.int32)[..., None] >> torch.arange(32, device=device) & 1).flatten(1)
    logits.masked_fill_(allowed[:, :vocabulary] == 0, -torch.inf)


def with_logprobs(logits: torch.Tensor, tokens: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's token, then its `count` likeliest tokens, and then the log-probabilities of all those.

    The log-probabilities are floats seen as integers, so that one copy to the host takes everything.
    """
    logprobs = logits.float().log_softmax(-1)
    ids = torch.cat([tokens, logprobs.topk(count).indices], 1)
    return torch.cat([ids, logprobs.gather(1, ids).view(torch.int32)], 1)


def read_logprobs(row: list[int], count: int) -> list[tuple[int, float]]:
    """Unpack a row of `with_logprobs` into pairs of a token and its log-probability."""
    values = np.asarray(row[len(row) // 2 :], np.int32).view(np.float32).tolist()
    return list(zip(row[: count + 1], values, strict=False))


class History:
    """What a request's penalties apply to. `tokens` gives its prompt, then its output so far."""

    def __init__(self, tokens: Callable[[], Sequence[int]], prompt_length: int, banned: Sequence[int] = ()) -> None:
        self.serial = next(_serials)
        self.banned = list(banned)
        self._tokens = tokens
        self._prompt_length = prompt_length

    def as_row(self, position: int, vocabulary: int) -> np.ndarray:
        """For each token: how often the first `position` outputs have it, with flags for the prompt and for a ban."""
        tokens = np.asarray(self._tokens(), np.int64)
        prompt = tokens[: self._prompt_length]
        output = tokens[self._prompt_length :][:position]
        row = np.bincount(output, minlength=vocabulary)[:vocabulary] * OUTPUT
        row[prompt[prompt < vocabulary]] |= IN_PROMPT
        row[[token for token in self.banned if token < vocabulary]] |= BANNED
        return row


class Sampler:
    """Keeps each request's history on the device, where the kernel adds the token that it draws.

    A row is made again from the `History` unless it has counted just the tokens before the position asked for. That
    covers a new request, a step that is tried again, and a row that went to another request in between.
    """

    def __init__(self, kernels: Kernels, vocabulary: int, requests: int) -> None:
        self._kernels = kernels
        self._vocabulary = vocabulary
        self._table = torch.empty(requests, vocabulary, dtype=torch.int32, device=kernels.device)
        #: By a history's serial number: its row of the table, and how many output tokens are counted there.
        self._rows: LRUCache[int, tuple[int, int]] = LRUCache(requests)
        kernels.warm_up(self._sample_at_random)

    def __call__(
        self,
        logits: torch.Tensor,
        samplings: Sequence[Sampling],
        histories: Sequence[History],
        positions: Sequence[int],
    ) -> torch.Tensor:
        """The next token of each row. `positions` counts each request's output so far."""
        tokens = self._kernels.empty(len(samplings), dtype=torch.int64)
        try:
            self._kernels.sample(logits, self.plan(samplings, histories, positions), self._table, tokens)
        except BaseException:
            self._rows.clear()  # A failed step may have counted some tokens.
            raise
        return tokens

    def plan(self, samplings: Sequence[Sampling], histories: Sequence[History], positions: Sequence[int]) -> Draws:
        if len(samplings) > len(self._table):
            self._table = self._table.new_empty(len(samplings), self._vocabulary)
            self._rows = LRUCache(len(samplings))
        for history in histories:
            self._rows.get(history.serial)  # This marks it as used, so that no other row of the batch evicts it.
        rows = [
            self._row(history, position) if history.banned or penalties(sampling) else -1
            for sampling, history, position in zip(samplings, histories, positions, strict=True)
        ]
        return plan_draws(samplings, positions, self._vocabulary, self._kernels.device, rows)

    def _row(self, history: History, position: int) -> int:
        row, counted = self._rows.get(history.serial, (len(self._rows), -1))
        if row == len(self._table):
            _, (row, _) = self._rows.popitem()
        if counted != position:
            self._table[row] = upload(history.as_row(position, self._vocabulary), self._kernels.device, np.int32)
        self._rows[history.serial] = (row, position + 1)
        return row

    def _sample_at_random(self) -> None:
        device = self._kernels.device
        size = self._vocabulary
        filters = [(0, 0, 1), (1, 0, 1), (0.7, 50, 1), (1, 0, 0.9), (0.9, 40, 0.8)]
        penalised = Sampling(repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5)
        samplings = [Sampling(temperature=t, top_k=k, top_p=p).over(penalised) for t, k, p in filters]
        draws = plan_draws(samplings, range(len(filters)), size, device, range(len(filters)))
        history = torch.randint(4 * OUTPUT, (len(filters), size), dtype=torch.int32, device=device)
        logits = 3 * torch.randn(len(filters), size, device=device, dtype=self._kernels.dtype)
        self._kernels.sample(logits, draws, history, self._kernels.empty(len(filters), dtype=torch.int64))
