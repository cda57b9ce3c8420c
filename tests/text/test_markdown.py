"""The text that Markdown shows: on a page, and so to every voice."""

import re
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ray_omni.text.markdown import VisibleText, escape, visible_text

ROOT = Path(__file__).parents[2]


def in_pieces(pieces):
    text = VisibleText()
    return ("".join(map(text.add, pieces)) + text.end()).strip()


def blocks(markdown):
    """The visible text with a bar between its blocks. It must be the same a character at a time."""
    shown = visible_text(markdown)
    assert in_pieces(markdown) == shown
    return " ¦ ".join(" ".join(block.split()) for block in shown.split("\n\n"))


HIDDEN = {
    "Yes. <!-- ask legal first --> No.": "Yes. No.",
    "<!-- ask legal first -->\nGo.": "Go.",
    "A\n\n<!--\nOld.\n\n- item\n```\n-->\n\nB": "A ¦ B",
    "<div><!-- one\n\ntwo --></div>\n\nB": "B",
    "A\n\n<!-- never closed\n\nsecret": "A",
    "---\ntitle: The plan\ntags:\n  - a\n- b\n# note\n---\n# Plan": "Plan",
    '+++\ntitle = "The plan"\n[extra]\n+++\nGo.': "Go.",
    "<script>\nvar a = '<script>';\n\nalert(a)\n</script>\nGo.": "Go.",
    "A <script>alert(1)</script> B <style>p {}</style> C": "A B C",
    "<!DOCTYPE html>\n<html><head><title>T</title></head><body><p>One</p><p>Two</p></body></html>": "One ¦ Two",
    '<div hidden>\n\nOld <div>plan</div>.\n\n</div>\n\nA <span style="display: none">B</span> C': "A C",
    "Go.\n\n[plan]: https://example.com/plan": "Go.",
    'Go.\n[plan]:\n  <docs/plan.md>\n  "The plan"\n[//]: # (a comment)\nStop.': "Go. ¦ Stop.",
    "It was ~~easy~~ hard.": "It was hard.",
    "It was ~~very, very\neasy~~ <del>simple</del> <s>fine</s> hard.": "It was hard.",
    "See [the plan][plan], [this][] and [that].": "See the plan, this and that.",
    'See [the site](http://a.example/b_(c) "Our site") or [me](javascript:go()).': "See the site or me.",
    "[![Build](data:image/png;base64,AAAA)](https://ci.example) Go ![a map](map.png) on.": "Go on.",
    "> [!NOTE]\n> Mind the gap.": "Note ¦ Mind the gap.",
    "- [x] Done\n- [ ] Not yet": "Done ¦ Not yet",
    "A claim[^1].\n\n[^1]: Its source.": "A claim. ¦ Its source.",
    "Title\n=====\n## Part ##\n***\n> > Quoted\n> on.": "Title ¦ Part ¦ Quoted on.",
    "***Very*** __bold__, un**believ**able, 这是**粗体**字": "Very bold, unbelievable, 这是粗体字",
    "<think>\nSo.\n\nYes.\n</think>Hello <Tip>there</Tip>.": "So. ¦ Yes. Hello there.",
}
SHOWN = {
    "Use the <think> tag. The dose is 5 mg.": "Use the think tag. The dose is 5 mg.",
    "Use the <script> tag.\n\nEnd it with </script> too.": "Use the script tag. ¦ End it with too.",
    "<script> tags run code.\n\nBe careful.": "script tags run code. ¦ Be careful.",
    "Press <Enter> to go on.": "Press Enter to go on.",
    "<Enter> goes on, <Menu> does not, and 按<Esc>键.": "Enter goes on, Menu does not, and 按 Esc 键.",
    "Type cp <source> <your file>, or List<String>.": "Type cp source your file, or List String.",
    "Press <kbd>Ctrl</kbd> for H<sub>2</sub>O<br>now": "Press Ctrl for H2O ¦ now",
    "If a < b and c > d, or x<5 & y>2, AT&T &amp; &#69;": "If a < b and c > d, or x<5 & y>2, AT&T & E",
    "2*3 = 6, 2*3*4, 2 * 3, 2**8, (a)*(b), snake_case_name": "2*3 = 6, 2*3*4, 2 * 3, 2**8, (a)*(b), snake_case_name",
    "row[i][j] is in [1][2].": "row[i][j] is in [1][2].",
    "About ~5 or ~6 km, ~~ not closed, [nor this, `nor that": "About ~5 or ~6 km, ~~ not closed, [nor this, `nor that",
    "Write `<!-- a -->`, ``a `b` ~~c~~`` or \\*this\\*.": "Write <!-- a -->, a `b` ~~c~~ or *this*.",
    "```html\n<!-- a -->\n\n# b\n```\nC": "<!-- a --> ¦ # b ¦ C",
    "> ````\n> ```\n> ````\n- ~~~\n  *a*\n  ~~~": "``` ¦ *a*",
    "[Ann]: Hello.\n[Bob]: Hi": "Ann: Hello. Bob: Hi",
    "---\nDear all, this is no setting.\n---\nBye": "Dear all, this is no setting. ¦ Bye",
    "---\nNote: the rule never closes.": "Note: the rule never closes.",
    "<https://a.example/x_y_z> or <jo@a.example>": "https://a.example/x_y_z or jo@a.example",
    "1. One\n1. Two\n   1. In\n1. Three\n\nAnd\n\n7) Seven": "1. One ¦ 2. Two ¦ 1. In ¦ 3. Three ¦ And ¦ 7. Seven",
    "| A | B |\n|---|:-:|\n| `a\\|b` | Yes. |\nc | d\n\ne": "A, B ¦ a|b, Yes. ¦ c, d ¦ e",
    "<table>\n<tr>\n<td>A</td>\n<td>B</td>\n</tr><tr><td>C</td><td>D</td></tr></table>": "A, B ¦ C, D",
    "<details>\n<summary>More</summary>\n\nIt **is** here.\n\n</details>": "More ¦ It is here.",
    "    Indented **prose**.\n\n-5 degrees, #1 and +44\n\n42": "Indented prose. ¦ -5 degrees, #1 and +44 ¦ 42",
}


@pytest.mark.parametrize(("markdown", "expected"), [*HIDDEN.items(), *SHOWN.items()])
def test_what_is_visible_however_the_file_was_saved(markdown, expected):
    assert blocks(markdown) == expected
    assert blocks("\ufeff" + markdown.replace("\n", "\r\n") + "\r\n") == expected
    assert blocks(markdown.replace("\n", "\r")) == expected


def test_plain_text_passes_unchanged_and_at_once():
    text = VisibleText()
    prose = 'He said: "It is 3.5 km (or so),  Ann."\nYes?\n\n你好，世界。'
    assert [text.add(character) for character in prose] == list(prose)


class Page(HTMLParser):
    words = ""

    def handle_data(self, data):
        self.words += data

    def handle_starttag(self, tag, attrs):
        self.words += " " * (tag in ("td", "th", "br"))


@pytest.mark.parametrize("path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_a_real_document_has_the_words_of_its_whole_rendering(path):
    markdown = path.read_text()
    page = Page()
    page.feed(MarkdownIt("commonmark").enable("table").render(markdown))
    shown = in_pieces(markdown[at : at + 7] for at in range(0, len(markdown), 7))
    # A browser draws the numbers of a list's items, which are not in the HTML.
    ours, theirs = (re.findall(r"\w+", re.sub(r"(?m)^\d+\. ", "", text)) for text in (shown, page.words))
    assert ours == theirs


FRAGMENTS = st.lists(
    st.sampled_from(
        [*"*_~`[]()<>!&#|-=\\:;^ \n\r\t1.。", "a", "Word ", "\n\n", "~~", "```", "**", "<!--", "-->", "---\n", "k: v\n",
         "<script>", "</script>", "<div>", "</div>", "<x>", "</x>", "<td>", "&amp;", "](a/b)", "[a]: b/c", "1. ", "> "]
    ),
    max_size=30,
)  # fmt: skip


@settings(max_examples=300, deadline=None)
@given(FRAGMENTS)
def test_the_text_does_not_depend_on_how_it_arrives(fragments):
    whole = "".join(fragments)
    assert in_pieces(fragments) == in_pieces(whole) == visible_text(whole)


@settings(max_examples=300, deadline=None)
@given(FRAGMENTS)
def test_escaped_text_is_shown_as_it_is(fragments):
    text = "a".join(["", *"".join(fragments).splitlines()])[1:].strip()
    assert visible_text(escape(text)) == text


@pytest.mark.parametrize(
    "unit", ["[", "[ ", "[a](", "`` ", "~~a ", "<a ", "<x>y", "<s>", "<!-- ", "\\", "> ", "[a]:\n"]
)
def test_markup_that_never_closes_takes_time_in_proportion_to_its_length(unit):
    def seconds(length):
        markdown = "a " * (unit != "[a]:\n") + unit * (length // len(unit))
        start = time.process_time()
        in_pieces(markdown[at : at + 64] for at in range(0, length, 64))
        return time.process_time() - start

    assert seconds(16_000) < 16 * seconds(2_000) + 0.1
