from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ray_omni.common.errors import HandoffError
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.pipeline.worker.send_buffer import SendBuffer


def chunk(start, end, total=None):
    return Chunk("key", "codes", start, list(range(start, end)), total and "stop", total)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8))), st.randoms())
def test_any_order_and_overlap_gives_each_item_once(extras, random):
    chunks = [chunk(n, n + 4) for n in range(0, 20, 4)] + [chunk(20, 20, total=20)]
    chunks += [chunk(start, min(start + size, 20)) for start, size in extras]
    random.shuffle(chunks)
    stream, released = Stream(), []
    for piece in chunks:
        released += [item for run in stream.accept(piece) for item in run]
        assert not stream.complete or len(released) == 20
    assert released == stream.read() == list(range(20))
    assert stream.read(3, 9) == [3, 4, 5, 6, 7, 8] and stream.finish == "stop"


def test_tensors_are_read_across_chunks():
    stream, rows = Stream(), torch.arange(12).view(6, 2)
    stream.accept(Chunk("key", "rows", 2, rows[2:]))
    stream.accept(Chunk("key", "rows", 0, rows[:3]))
    assert torch.equal(stream.read(1, 5), rows[1:5])


@pytest.mark.parametrize(
    "chunks", [[chunk(0, 5), chunk(3, 4, 4)], [chunk(4, 4, 4), chunk(3, 5)], [chunk(4, 4, 4), chunk(5, 5, 5)]]
)
def test_items_that_contradict_the_total_are_refused(chunks):
    stream = Stream()
    stream.accept(chunks[0])
    with pytest.raises(HandoffError):
        stream.accept(chunks[1])


def test_a_new_attempt_does_not_inherit_what_lay_beyond_a_gap():
    stream = Stream()
    stream.accept(chunk(2, 4, total=4))
    stream.forget_early()
    stream.accept(chunk(0, 2))
    assert (stream.length, stream.complete) == (2, False)


@given(st.lists(st.integers(1, 6), min_size=1), st.randoms())
def test_what_is_taken_is_freed_and_cannot_be_read_again(sizes, random):
    stream, taken = Stream(), []
    for size in sizes:
        stream.accept(chunk(stream.length, stream.length + size))
        taken += stream.take(random.randint(0, 8))
        assert stream.read(stream.start) == list(range(len(taken), stream.length))
        assert sum(map(len, stream._pieces)) < stream.length - len(taken) + 6
    assert taken + stream.take() == list(range(stream.length)) and not stream._pieces
    with pytest.raises(AssertionError, match="discarded"):
        stream.read()


def test_a_stream_can_begin_past_what_was_delivered():
    stream = Stream()
    assert not stream.accept(replace(chunk(12, 14, total=14), origin=10))
    assert stream.accept(replace(chunk(10, 12), origin=10)) == [[10, 11], [12, 13]] and stream.complete


def test_chunks_that_wait_together_leave_as_one():
    unsent = SendBuffer()
    unsent.add({"a": [chunk(5, 6)], "b": [chunk(5, 6)]})
    unsent.add({"a": [replace(chunk(6, 8, total=8), depends_on={"answer": 4}), replace(chunk(9, 10), key="other")]})
    assert unsent.patience == 1 + 5 / 16
    (joined, other), (alone,) = unsent.take().values()
    assert (joined.offset, joined.items, joined.total, joined.depends_on) == (5, [5, 6, 7], 8, {"answer": 4})
    assert (other.items, alone.items) == ([9], [5])
    unsent.add({"a": [chunk(0, 1)]})
    assert unsent.patience == 0
