"""Cues keep to the broadcasters' limits, lose no word, and break at phrases."""

import io
from itertools import pairwise

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_omni.text.subtitles import TimedWord, make_cues, write_subtitles


def spoken(text, seconds_each=0.3):
    return [TimedWord(f" {word}", n * seconds_each, (n + 1) * seconds_each) for n, word in enumerate(text.split())]


def lines_of(text, seconds_each=0.3):
    return [cue.lines for cue in make_cues(spoken(text, seconds_each))]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(
                ["a", "the", "and", "connection", "done.", "well,", "x" * 100, "東京", "two words", "\n", "Dr."]
            ),
            st.sampled_from([0, 0.02, 0.3, 0.9, 12]),
            st.sampled_from([0, 0, 0.1, 1, 30]),
        ),
        max_size=60,
    )
)
def test_any_words_give_cues_within_the_limits(script):
    words, now = [], 0
    for text, length, pause in script:
        words.append(TimedWord(f" {text}", now, now + length))
        now += length + pause
    cues = make_cues(words)
    assert "".join("".join(line for cue in cues for line in cue.lines).split()) == "".join(
        "".join(w.text for w in words).split()
    )
    assert all(1 <= len(cue.lines) <= 2 and all(0 < len(line) <= 42 for line in cue.lines) for cue in cues)
    assert all(1 <= round(cue.end - cue.start, 3) <= 7 for cue in cues)
    assert all(before.end <= after.start for before, after in pairwise(cues))


def test_breaks_fall_between_phrases():
    text = "The server opens a second connection to a database in the other region when the first one fails,"
    text += " and it tells Dr. Li."
    assert lines_of(text) == [
        ("The server opens a second connection", "to a database in the other region"),
        ("when the first one fails,", "and it tells Dr. Li."),
    ]


def test_a_short_sentence_shares_a_cue_rather_than_flash_by():
    assert lines_of("No. I never said that to him.") == [("No.", "I never said that to him.")]


def test_a_heading_does_not_run_into_its_paragraph():
    paragraph = [
        word._replace(start=word.start + 1.2, end=word.end + 1.2) for word in spoken("The sea is calm tonight.")
    ]
    lines = [line for cue in make_cues(spoken("Part 1") + paragraph) for line in cue.lines]
    assert lines == ["Part 1", "The sea is calm tonight."]


def test_a_cue_starts_with_its_first_word_and_does_not_span_a_silence():
    first, second = make_cues([TimedWord(" Wait", 4, 4.3), TimedWord(" here.", 9, 9.4)])
    assert (first, second) == ((("Wait",), 4, 5), (("here.",), 9, 10))


def test_a_script_with_no_spaces_gets_none_and_half_as_many_characters():
    text = "今日はとても良い天気ですね。明日も晴れると良いのですが、予報では午後から雨が降るそうです。"
    cues = make_cues([TimedWord(text, 0, 9)])
    assert "".join(line for cue in cues for line in cue.lines) == text
    assert max(len(line) for cue in cues for line in cue.lines) <= 21


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_a_player_shows_markup_as_text(format):
    text = "Use <b> or --> and </i> &amp;"
    data = write_subtitles(make_cues(spoken(text, 0.1)), format).encode()
    assert data.count(b"-->") == 1
    with av.open(io.BytesIO(data)) as container:
        (shown,) = (subtitle for packet in container.demux() for subtitle in packet.decode())
    assert shown.ass.decode().split(",", 8)[8].replace("\u2060", "") == text
