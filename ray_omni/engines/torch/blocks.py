"""Who holds which block of the KV cache, and which blocks hold a known prefix."""

from collections import OrderedDict

from ray_omni.kernels.operands import BLOCK_SIZE


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


class BlockPool:
    """Blocks 1 to `total`. Block 0 is padding, and belongs to nobody."""

    def __init__(self, total: int) -> None:
        self.total = total
        #: For each block that is in use, how many sequences hold it.
        self._holders: dict[int, int] = {}
        #: Free blocks that hold nothing.
        self._blank = list(range(total, 0, -1))
        #: Free blocks that still hold a prefix, least recently used first.
        self._spare: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._spare)

    def take(self) -> int:
        """Hold a free block. A cached prefix is evicted only if no block is blank."""
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._spare.popitem(last=False)
            del self._by_digest[self._digests.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, digest: bytes) -> int | None:
        """Hold the block that ends this prefix, if there is one."""
        block = self._by_digest.get(digest)
        if block is not None:
            self._spare.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """Let later sequences share this block, as the end of the prefix that has this digest."""
        if digest not in self._by_digest and block not in self._digests:
            self._by_digest[digest] = block
            self._digests[block] = digest

    def release(self, blocks: list[int]) -> None:
        # Later blocks are evicted first, since they are useless without the earlier ones.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._digests:
                    self._spare[block] = None
                else:
                    self._blank.append(block)
