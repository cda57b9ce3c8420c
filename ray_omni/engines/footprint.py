"""The memory that one replica takes on each of its GPUs."""

from dataclasses import dataclass

GIB = 2**30
#: What a process takes outside torch's allocator: its CUDA context, its kernels and cuBLAS's workspace.
PROCESS_BYTES = 3 * GIB // 4
#: The KV cache leaves this much of any spare memory to the allocator, which rounds each weight up to a segment.
_ROUNDING_BYTES = GIB // 8
#: How much of the other spare memory the KV cache gets. The rest is for fragmentation.
_CACHE_FILL = 0.85


@dataclass(frozen=True)
class Footprint:
    """Every size is in bytes."""

    weights: int
    #: A bound on a step's activations and graphs.
    stepping: int
    #: A bound on the memory for encoding media, which vLLM's own measurement leaves out.
    encoding: int = 0
    #: What each position takes of the KV cache.
    token_bytes: int = 0
    #: The smallest KV cache that holds the largest request.
    least_tokens: int = 0
    #: The largest KV cache that could be of any use.
    most_tokens: int = 0
    #: If the config sets it, the weights and the cache get this part of the share. The rest replaces the bounds above.
    memory_fraction: float | None = None
    #: Whether it may go to a CPU when the GPUs have no room.
    suits_cpu: bool = False
    #: Whether its engine sizes the KV cache from this footprint by itself, as vLLM does.
    sizes_own_cache: bool = False

    @property
    def working(self) -> int:
        """The memory that is neither weights nor KV cache."""
        return PROCESS_BYTES + self.stepping + self.encoding

    @property
    def need(self) -> float:
        """The least memory in which a replica can start, and serve its largest request."""
        held = self.weights + self.least_tokens * self.token_bytes
        return held / self.memory_fraction if self.memory_fraction else held + self.working

    def cache_tokens(self, share: float) -> int:
        """The size of its KV cache if it is given `share` bytes."""
        if not self.token_bytes:
            return 0
        spare = share - self.need
        spare = spare * self.memory_fraction if self.memory_fraction else max(spare - _ROUNDING_BYTES, 0) * _CACHE_FILL
        return min(self.least_tokens + int(spare // self.token_bytes), self.most_tokens)
