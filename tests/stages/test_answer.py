import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_omni.stages.answer import Answer


def write(pieces, stops=(), limit=100):
    """Token n is the bytes `pieces[n]`, and the token after the last is the stop token."""
    answer = Answer(
        lambda tokens: b"".join(pieces[t] for t in tokens).decode(errors="replace"), {len(pieces)}, stops, limit
    )
    for token in range(len(pieces) + 1):
        if not answer.finish:
            answer.push(token)
    return answer


@pytest.mark.parametrize(
    ("pieces", "stops", "shown", "words"),
    [
        ([b"a", b"b"], [], ["a", "b", ""], 2),
        ([b"caf", b"\xc3", b"\xa9!"], [], ["caf", "", "é!", ""], 3),
        ([b"Hi", b" EN", b"D x"], ["END"], ["Hi", " ", ""], 1),
        ([b"Hi", b"E", b"N", b"x"], ["END"], ["Hi", "", "", "ENx", ""], 4),
        ([b"Hi", b"EN"], ["END"], ["Hi", "", "EN"], 2),
        ([b"a", b"\xc3", b"\xa9"], ["é"], ["a", "", ""], 1),
        ([b"a", b"a", b"a", b"b"], ["aab"], ["", "", "a", ""], 1),
    ],
)
def test_what_is_shown_and_spoken(pieces, stops, shown, words):
    answer = write(pieces, stops)
    assert [text for _, text in answer.sampled] == shown
    assert [token for token, _ in answer.spoken] == list(range(words)) and answer.finish == "stop"


@given(st.text("abé😀", min_size=1, max_size=12), st.text("abé", min_size=1, max_size=3), st.data())
def test_any_split_gives_the_text_before_the_stop(text, stop, data):
    raw = text.encode()
    edges = sorted({0, len(raw), *data.draw(st.lists(st.integers(0, len(raw))))})
    answer = write([raw[a:b] for a, b in zip(edges, edges[1:], strict=False)], [stop])  # noqa: RUF007
    kept = text.split(stop)[0]
    assert "".join(shown for _, shown in answer.sampled) == kept
    assert len(answer.spoken) == sum(edge <= len(kept.encode()) for edge in edges[1:])
    assert kept.startswith("".join(spoken for _, spoken in answer.spoken))
