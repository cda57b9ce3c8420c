"""A narration pauses between blocks, and skips code unless it is asked to read it."""

import numpy as np
import pytest

from ray_omni import Message, Request, Sampling
from ray_omni.parts.plans.reading import code_notice
from ray_omni.text.clauses import Clauses
from ray_omni.text.markdown import visible_text
from tests.support.rig import Rig

ARTICLE = "# Tides\n\nThe sea rises. It falls.\n\n```py\nprint(tide)\n```\nUse `tide` daily.\n"


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_clauses_know_where_a_block_starts_however_the_text_arrives(size):
    clauses, found = Clauses(english=True, code_notice="Skipped."), []
    for start in range(0, len(ARTICLE) + size, size):
        clauses.add(ARTICLE[start : start + size]) if start < len(ARTICLE) else clauses.end()
        while (clause := clauses.cut(len(found))) and clause.text:
            found.append((clause.text, clause.starts_block))
    expected = [("The sea rises.", True), ("It falls.", False), ("Skipped.", True), ("Use tide daily.", True)]
    assert found == [("Tides", False), *expected]


def test_only_a_given_text_has_its_code_skipped_and_in_the_voices_language():
    assert code_notice(Request(say=ARTICLE), "es") == "Se omite un bloque de código."
    assert code_notice(Request(say=ARTICLE, read_code=True), "en") is None
    assert code_notice(Request([Message("user", "Write code.")]), "en") is None
    assert visible_text("> ~~~\n> a\n> ~~~\n\nEnd.\n\n```\nnever closed", "<Code>").split() == [
        "<Code>",
        "End.",
        "<Code>",
    ]


@pytest.mark.slow
async def test_a_voice_pauses_at_headings_and_paragraphs_and_announces_code():
    rig = Rig("en_US-john-medium")
    skipped, read = await rig.run(
        *(Request(say=ARTICLE, speak=True, seed=0, return_word_times=True, read_code=code) for code in (False, True))
    )
    said = " ".join(word.text for word in skipped.words)
    assert said == "Tides The sea rises. It falls. A block of code is skipped. Use tide daily."
    assert "print(tide)" in [word.text for word in read.words]

    def silence_before(index):
        rate = skipped.audio.sample_rate
        start, end = skipped.words[index - 1].end_s, skipped.words[index].start_s
        return np.count_nonzero(skipped.audio.samples[round(start * rate) : round(end * rate)] == 0) / rate

    after_heading, within_paragraph, after_paragraph = map(silence_before, [1, 4, 6])
    assert min(after_heading, after_paragraph) > 0.49 and within_paragraph < 0.05


async def test_the_qwen_voices_skip_code_too(qwen3, qwen3_tts):
    tts = Rig(qwen3_tts("custom_voice"))

    def first_passage(text, **options):
        return tts._frontend.plan(Request(say=text, speak=True, **options)).work["talker"].params.first_passage

    assert first_passage("```\nx = 1\n```") == first_passage("A block of code is skipped.")
    assert first_passage("```\nx = 1\n```", read_code=True) == first_passage("x = 1")
    spoken = await Rig(qwen3).one(Request(say="```\nx = 1\n```", speak=True, talker=Sampling(max_tokens=2)))
    assert spoken.text == "A block of code is skipped."
