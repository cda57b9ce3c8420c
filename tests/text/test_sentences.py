"""Where sentences and clauses end."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_omni.text.sentences import Ending, Sentences


def cut(pieces, least=Ending.SENTENCE):
    sentences = Sentences(least)
    return [sentence for piece in pieces for sentence in sentences.add(piece)] + sentences.add("", has_ended=True)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Meet Gen. Lee on Jan. 5 at 9 a.m. sharp."],
        ["Come at 9 a.m.", "Bring pens, ink, etc. and paper.", "See No. 5 in the U.S. mail."],
        ['Dr. Li paid 3.50, "too much."', "Why?", "Well... maybe."],
        ["1. Mix it.", "it is done.", "Am 3. oder z.B. morgen."],
        ["This line was wrapped by an\neditor, as were those of\nMaria Lopez in her day.", "Yes."],
    ],
)
def test_sentences_end_only_where_a_reader_would_end_them(sentences):
    text = " ".join(sentences)
    assert cut(text) == cut([text]) == sentences


def test_blocks_and_full_width_marks_end_sentences_and_commas_end_clauses():
    assert cut("A heading with no full stop\n\neggs\n「好。」再见") == [
        "A heading with no full stop",
        "eggs",
        "「好。」",
        "再见",
    ]
    assert cut("On March 3, 2027, we won; 你好，再见", Ending.CLAUSE) == [
        "On March 3, 2027,",
        "we won;",
        "你好，",
        "再见",
    ]


def test_a_plain_sentence_does_not_wait_for_the_next():
    assert Sentences().add("We go home. ") == ["We go home."]


@settings(max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*'.,!? \n"」。5a', "Dr", "Jan", " 9 a.m.", "The ", "word" * 6, " " * 9]), max_size=30))
def test_cuts_lose_nothing_and_do_not_depend_on_how_the_text_arrives(fragments):
    whole = "".join(fragments)
    for least in Ending.SENTENCE, Ending.CLAUSE:
        assert cut(fragments, least) == cut(whole, least) == cut([whole], least)
        assert "".join("".join(cut(whole, least)).split()) == "".join(whole.split())
