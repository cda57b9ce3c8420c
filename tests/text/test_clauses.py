"""Where a text is cut, and what of its layout is spoken."""

import textwrap
import time
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reading import language, pieces, said


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well, it is late. Go home!", ["Well,", "it is late.", "Go home!"]),
        ("Dr. Smith paid 3.5. Mr. J. Doe did not.", ["Dr Smith paid three point five.", "Mr J Doe did not."]),
        ("It costs 1,000.50 today. Yes.", ["It costs one thousand point five zero today.", "Yes."]),
        ("Eat fruit e.g. Fuji apples. So do I. Really.", ["Eat fruit for example Fuji apples.", "So do I.", "Really."]),
        ("The sea is wide and it is deep.", ["The sea is wide", "and it is deep."]),
        ('He said "stop." Then he left.', ['He said "stop."', "Then he left."]),
        ("Come at 9 a.m. It is 1°C. Run.", ["Come at nine AM.", "It is one degree Celsius.", "Run."]),
        ("# Title\n\n- **Bold** and _soft_\n* `code`\n---\n> quote", ["Title", "Bold and soft", "code", "quote"]),
        ("1. First step\n2. Second step", ["one. First step", "two. Second step"]),
        ("See [the site](http://a.example/b_(c)). Ok.", ["See the site.", "Ok."]),
        ('<a href="x">Tom</a> &amp; $x^2$', ["Tom & x squared"]),
        ("```python\nx = 2 * 3\n```\n| a | b |\n|---|---|", ["x = two times three", "a, b"]),
        ("... ** !", []),
        ("Use the <think> tag. The dose is 5 mg.", ["Use the think tag.", "The dose is five milligrams."]),
        ("Use `<think>` tags. Yes <thin", ["Use <think> tags.", "Yes <thin"]),
        ("2*3 = 6, a * b, 2**3", ["two times three = six,", "a times b,", "two cubed"]),
        ("**Step 1: Mix the flour**\nPut it in a bowl.", ["Step one:", "Mix the flour", "Put it in a bowl."]),
    ],
)  # fmt: skip
def test_what_is_spoken(text, expected):
    assert pieces(text) == pieces([text]) == expected


def test_other_languages_are_cut_at_their_own_punctuation_and_not_at_english_words():
    assert pieces("你好，世界。再见", "zh_CN") == ["你好，", "世界。", "再见"]
    assert pieces("नमस्ते। आप कैसे हैं?", "hi_IN") == ["नमस्ते।", "आप कैसे हैं?"]
    assert pieces("Wir wohnen schon lange in Bonn.", "de_DE") == ["Wir wohnen schon lange in Bonn."]


PROSE = (
    "Last summer my whole family went to Paris and stayed for about three weeks in a small flat, where we often saw "
    "Maria Lopez walking home. On March 3, 2027 she sold it for $1.5 million and Dr. Jones moved 5 km away."
)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n  "])
@pytest.mark.parametrize("columns", [36, 40, 50, 60, 72, 80])
def test_wrapped_prose_is_read_as_if_it_were_on_one_line(columns, line_end):
    assert pieces(line_end.join(textwrap.wrap(PROSE, columns))) == pieces([PROSE])


@pytest.mark.parametrize(
    "layout",
    ["- {}\n" * 3, "{}  \n" * 3, "{}\n\n" * 3, "# {}\n{}\n| {} |", "```\n{}\n{}\n{}\n```", "✅ {}\n" * 3],
)  # fmt: skip
def test_lists_headings_and_code_still_pause_at_each_line(layout):
    lines = ["buy some fresh brown eggs", "walk the neighbour's dog", "feed the hungry old cat"]
    assert pieces(layout.format(*lines)) == lines


@pytest.mark.parametrize(
    "lines", [["eggs", "olive oil", "salt"], ["Buy some fresh brown eggs", "Walk the neighbour's dog", "Feed the cat"]]
)
def test_a_list_with_no_marks_pauses_too(lines):
    assert pieces("\n".join(lines)) == lines


@pytest.mark.parametrize(
    "whole",
    ["$1.5 million", "March 3, 2027", "the 3rd of Jan. 2027", "5 km", "9 a.m. EST", "9 a.m. - 5 p.m. daily", "USD 20",
     "+44 20 7946 0958", "1 1/2 fl oz", "No. 5", "Henry VIII", "72 °F"],
)  # fmt: skip
def test_no_cut_falls_inside_what_is_read_as_one(whole):
    for before in range(12):
        assert any(language("en_US").of(whole) in piece for piece in pieces(f"{'la ' * before}{whole} la la"))


@pytest.mark.parametrize(
    ("start", "first"),
    [
        ("Well, i", "Well,"),
        ("Hello.\n", "Hello."),
        ("Hello there. ", "Hello there."),
        ("**Well, t", "Well,"),
        ("# Tides\n", "Tides"),
        ("- First, t", "First,"),
        ("<p>Well, t", "Well,"),
        ("Press <Enter> now, t", "Press Enter now,"),
        ("See [it](http://a.example), t", "See it,"),
        ("---\ntitle: Tides\n---\nWell, t", "Well,"),
        ("Shopping list\n", "Shopping list"),
        ("The Little Robot Who Loved Music\nOnce ", "The Little Robot Who Loved Music"),
        ("The sea is wide and ", "The sea is wide"),
        ("la " * 6 + "l", "la " * 5 + "la"),
        ("la " * 5 + "$1.5 m", "la la la la"),
        ("Now you see what is the m", "Now you see what"),
        ("a" * 200, "a" * 200),
    ],
)
def test_the_first_piece_does_not_wait_for_the_rest(start, first):
    assert pieces(start, ends=False) == [first]


FRAGMENTS = ["Dr", ".", " ", " and", "a", " b c", "\n", "\r", ",", "3", "The", "*", "。", "x" * 90, "y" * 9, "<think>",
             "</think>", "<", "`", "```", " March", " 9 a.m.", "EST", "$", "-", "Paris", ":", "#", "🎉"]  # fmt: skip


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=60))
def test_cuts_do_not_depend_on_how_the_text_arrives(chunks):
    assert pieces(chunks) == pieces("".join(chunks)) == pieces(["".join(chunks)])


@given(st.lists(st.sampled_from("0123456789 $.,:/-+%°'emsxKM½²^\x00\x1c\u200d٣Ⅷ"), max_size=30))
def test_any_text_is_read_without_an_error_or_a_control_character(letters):
    assert not [letter for letter in said("".join(letters)) if unicodedata.category(letter) == "Cc"]


@pytest.mark.parametrize("unit", ["9", "1,", "1.", "1-", "$1 ", "a. ", "](", "<a ", "<think>", " ", "a@", "-|", "p. 1"])
def test_a_long_run_of_anything_is_read_quickly_in_small_pieces(unit):
    text, start = unit * (2000 // len(unit)), time.process_time()
    spoken = pieces(text[at : at + 4] for at in range(0, len(text), 4))
    assert time.process_time() - start < 2 and max(map(len, spoken), default=0) < 2000
