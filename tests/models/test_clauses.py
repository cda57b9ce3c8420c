import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_omni.models.piper.clauses import next_cut, speakable


def pieces(chunks):
    """What is spoken of a text that arrives in these chunks."""
    spoken, text = [], ""
    for chunk in [*chunks, None]:
        text += chunk or ""
        while cut := next_cut(text, len(spoken), final=chunk is None):
            spoken += filter(None, [speakable(text[:cut])])
            text = text[cut:]
    return spoken


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well, it is late. Go home!", ["Well,", "it is late.", "Go home!"]),
        ("Dr. Smith paid 3.5 dollars. Mr. J. Doe did not.", ["Dr Smith paid 3.5 dollars.", "Mr J Doe did not."]),
        ("It costs 1,000.50 today. Yes.", ["It costs 1,000.50 today.", "Yes."]),
        ("Eat fruit e.g. Fuji apples. So do I. Really.", ["Eat fruit for example Fuji apples.", "So do I.", "Really."]),
        ("The sea is wide and it is deep.", ["The sea is wide", "and it is deep."]),
        ('He said "stop." Then he left.', ['He said "stop."', "Then he left."]),
        ("# Title\n\n- **Bold** and _soft_\n* `code`\n---\n> quote", ["Title", "Bold and soft", "code", "quote"]),
        ("1. First step\n2. Second step", ["1. First step", "2. Second step"]),
        ("See [the site](http://a.example/b). Ok.", ["See the site.", "Ok."]),
        ("```python\nx = 2 * 3\n```\n| a | b |\n|---|---|", ["x = 2 times 3", "a b"]),
        ("你好，世界。再见", ["你好，", "世界。", "再见"]),
        ("... ** !", []),
    ],
)
def test_what_is_spoken(text, expected):
    assert pieces(text) == pieces([text]) == expected


def test_text_with_no_punctuation_is_still_spoken_as_it_comes():
    assert next_cut("la " * 50, 5, final=False) and next_cut("a" * 300, 0, final=False)


@given(
    st.lists(
        st.sampled_from(["Dr", ".", " ", " and", "a", " b c", "\n", ",", "3", "The", "*", "。", "x" * 90]), max_size=60
    )
)
def test_cuts_do_not_depend_on_how_the_text_arrives(chunks):
    assert pieces(chunks) == pieces(["".join(chunks)])
