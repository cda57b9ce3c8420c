"""The journal alone, under seeded random deliveries and crashes."""

import asyncio
import random

import pytest

from ray_omni import CodesDelta
from ray_omni.pipeline.control.journal import Journal
from ray_omni.pipeline.protocol.graph import StreamSpec
from ray_omni.pipeline.protocol.messages import Chunk

LENGTH = 24
#: Item n of each stream is made from items 0 to n of the one before it. The last is delivered and not kept.
CHAIN = ["first", "second", "third"]


def attempt(journal, number, draw):
    """All the chunks of one attempt. Like a stage, it repeats what is journaled, and samples the rest afresh."""
    chunks, source = [], [()] * LENGTH
    for depth, name in enumerate(CHAIN):
        kept = journal.streams[name].read() if name != CHAIN[-1] else []
        source = kept + [(*item, number) if name != CHAIN[-1] else item for item in source[len(kept) :]]
        start = 0
        while start < LENGTH:
            end = min(start + draw.randint(1, 4), LENGTH)
            ending = ("stop", LENGTH) if end == LENGTH else (None, None)
            depends_on = dict.fromkeys(CHAIN[: depth + 1], end + (end == LENGTH))
            chunks += [Chunk("key", name, start, source[start:end], *ending, depends_on)] * draw.choice([1, 1, 2])
            start = end
    # Roughly in order, or hardly anything would settle before a crash.
    return sorted(chunks, key=lambda chunk: chunk.offset + draw.gauss(0, 4))


@pytest.mark.parametrize("seed", range(60))
async def test_what_the_caller_gets_always_follows_from_what_is_journaled(seed):
    draw, journal = random.Random(seed), Journal()
    journal.open_streams(StreamSpec(name, "stage", journaled=name != CHAIN[-1], to_event=CodesDelta) for name in CHAIN)
    for number in range(4):
        chunks = attempt(journal, number, draw)
        for chunk in chunks[: draw.randrange(len(chunks)) if number < 3 else None]:
            journal.accept(chunk)
            lengths = [journal.streams[name].length for name in CHAIN]
            assert lengths == sorted(lengths, reverse=True)
        journal.begin_again()
    assert all(stream.complete for stream in journal.streams.values())

    told = {name: [] for name in CHAIN}
    journal.tell(EOFError())
    with pytest.raises(EOFError):
        async with asyncio.timeout(5):
            while True:
                event, name = await journal.take()
                told[name] += event.frames
    assert told["first"] == journal.streams["first"].read() and journal.taken == dict.fromkeys(CHAIN, LENGTH)
    assert [item[:1] for item in told["second"]] == told["first"] and told["third"] == told["second"]
