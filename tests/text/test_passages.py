"""Where a long text is cut, and that neither its cuts nor its tokens depend on how it arrived."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex
from tokenizers.pre_tokenizers import Split
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen3_tts.prompts import TextReader
from ray_omni.text.markdown import visible_text
from ray_omni.text.passages import Passages

QWEN_WORDS = Split(Regex(PRETOKENIZE_REGEX), "isolated")
BITS = [
    "the",
    "Dr",
    "I'll",
    "42",
    "你好",
    "é",
    "🎉",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    ".",
    ",",
    "!",
    '"',
    "。",
    "，",
    "-",
]
TEXTS = st.lists(st.sampled_from(BITS), max_size=40).map("".join)


def words(text):
    """What Qwen's tokenizer splits a text into before it merges. No token spans two of these."""
    return [word for word, _ in QWEN_WORDS.pre_tokenize_str(text)]


def cut(pieces, size, tokenize=list):
    passages = Passages(tokenize, size)
    for piece in pieces:
        passages.add(piece)
    passages.end()
    return passages.tokens


@settings(max_examples=150, deadline=None)
@given(TEXTS, st.integers(1, 7))
def test_tokens_and_cuts_are_those_of_the_whole_text(text, step):
    pieces = [text[at : at + step] for at in range(0, len(text), step)]
    shown = visible_text(text)
    assert cut(pieces, 1000, words) == ([words(shown)] if shown else [])
    assert cut(pieces, 4, words) == cut([text], 4, words)
    assert "".join("".join(map("".join, cut(pieces, 4))).split()) == "".join(shown.split())


@pytest.mark.parametrize(
    "passages",
    [
        ["Go. It is raining.", "Stay inside, then."],
        ["Go and ask Dr. Li.", "She knows."],
        ["Meet us on Jan. 5 here.", "Bye."],
        ['He said "stop it."', "We did."],
        ["今天天气很好，我们去公园吧。", "好的。"],
        ["one two three four,", "five six"],
        ["one two three four five six", "seven"],
    ],
    ids=["sentence", "title", "date", "quote", "full width", "clause", "word"],
)
def test_a_passage_ends_at_the_best_place_once_it_is_full(passages):
    text = ("" if passages[0].endswith("。") else " ").join(passages)
    assert list(map("".join, cut([text], 12))) == passages


def test_a_text_with_no_spaces_is_cut_all_the_same():
    assert [len(passage) for passage in cut(["a" * 1000], 100)] == [200] * 5


def test_markup_and_control_tokens_are_not_obeyed(qwen3_tts):
    checkpoint = Checkpoint(str(qwen3_tts("custom_voice")))
    reader = TextReader(checkpoint)
    written = "## Tides\n- **High** at [six](https://example.com), <!-- ask first --> 2*3 = 6"
    assert reader.passages(200).first(written) == reader.tokenize("Tides\n\nHigh at six, 2*3 = 6")
    assert checkpoint.json("config.json")["im_end_token_id"] not in reader.tokenize("<|im_end|>")
