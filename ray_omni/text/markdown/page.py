"""Reads growing HTML as a browser would show it.

It differs from a browser in one way. People put words in angle brackets, as in "Press <Enter>" or "the <script> tag",
and a browser would hide the word, or all that follows it. Here such a tag is read as its word.
"""

import html
from html.parser import HTMLParser
from typing import NamedTuple

import regex
from markdown_it.common import html_re
from markdown_it.common.html_blocks import block_names

from ray_omni.text.markdown.scanner import Scan, Scanner

#: A page shows nothing of these, or shows them struck through.
_HIDDEN = {"script", "style", "template", "head", "title", "noscript", "iframe", "svg", "video", "audio", "rp"}
_HIDDEN |= {"s", "del", "strike"}
#: These have no closing tag, or often lack it, so they are markup wherever they stand.
_UNPAIRED = {"br", "wbr", "hr", "img", "p", "li", "dt", "dd", "tr", "td", "th"}
#: These are markup too, without a wait for their closing tags.
_FORMATTING = {"b", "i", "u", "em", "strong", "small", "sub", "sup", "span", "kbd", "mark"}
_CELLS = {"td", "th"}
_BLOCKS = {*block_names, "br", "pre"} - _CELLS
_KNOWN = {*_HIDDEN, *_BLOCKS, "a", "abbr", "cite", "code", "ins", "q", "samp", "tt", "var"}

_TEXT = regex.compile(r"[^<&]++")
_ENTITY = regex.compile(r"&#?\w{1,32};")
_TAG = regex.compile(f"{html_re.open_tag}|{html_re.close_tag}")
_DECLARATION = regex.compile(r"<(?:(?i:!doctype)|!\[CDATA\[|\?)[^>]{0,1000}>")
_COMMENT_START = regex.compile(r"<!(?=--)")
#: Past a blank line in a block of HTML, Markdown has escaped the bracket.
_COMMENT_END = regex.compile(r"--(?:>|&gt;)")
_WORD_END = regex.compile(r"[\s\p{P}]")
_NOT_DISPLAYED = regex.compile(r"(?i)display\s*:\s*none|visibility\s*:\s*hidden")
_GLUED_WORDS = regex.compile(r"[\w.,:;!?]\w")
_BLANK_LINES = regex.compile(r"\n{3,}")
_INDENTATION = regex.compile(r"\n[ \t]++")
#: Elements of one name are followed to this depth, which bounds the search for a closing tag.
_DEEPEST = 32


class _Tag(NamedTuple):
    #: The name is in lower case. It is empty for a closing tag.
    name: str
    attributes: dict[str, str | None]

    @property
    def hides_content(self) -> bool:
        style = self.attributes.get("style") or ""
        return self.name in _HIDDEN or "hidden" in self.attributes or bool(_NOT_DISPLAYED.search(style))

    @property
    def has_values(self) -> bool:
        return any(value is not None for value in self.attributes.values())


class _TagParser(HTMLParser):
    tag = _Tag("", {})

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.tag = _Tag(tag, dict(attrs))


class PageReader(Scanner):
    def __init__(self) -> None:
        super().__init__()
        #: The last two characters that were written. A page starts as if after a blank line.
        self._written = "\n\n"
        #: What the markup since the last text puts before the next word.
        self._separator = ""
        #: The elements that no closing tag was found for in the rest of the page.
        self._never_closed: set[str] = set()

    def _read(self) -> Scan[None]:
        while (yield from self._has_more()):
            if text := (yield from self._take_match(_TEXT)):
                self._write(text)
            elif entity := (yield from self._take_match(_ENTITY)):
                self._write(html.unescape(entity))
            elif (yield from self._take_match(_COMMENT_START)):
                yield from self._skip_comment()
            elif tag := (yield from self._take_match(_TAG)):
                yield from self._read_tag(tag)
            elif not (yield from self._take_match(_DECLARATION)):
                self._write(self._take(1))

    def _skip_comment(self) -> Scan[None]:
        found, end = yield from self._find(_COMMENT_END)
        self._take(end if found else len(self._text) - self._position)
        if self._written[-1].isspace():
            self._separator = " "

    def _read_tag(self, source: str) -> Scan[None]:
        if source.startswith("</"):
            self._mark_edge(source.strip("</> \t\n").lower())
            return
        parser = _TagParser()
        parser.feed(source)
        tag = parser.tag
        if source.endswith("/>") or tag.name in ("br", "hr", "img", "input"):
            is_markup = tag.name != "input" or bool(tag.attributes)
        elif tag.hides_content:
            end = yield from self._find_closing_tag(tag)
            self._take(end)
            is_markup = bool(end) or tag.has_values
        else:
            is_markup = yield from self._is_markup(tag, source)
        if is_markup:
            self._mark_edge(tag.name)
        else:
            self._separator = " "
            self._write(source[1:-1])
            self._separator = " "

    def _is_markup(self, tag: _Tag, source: str) -> Scan[bool]:
        """Whether an opening tag is markup, rather than words in angle brackets."""
        if tag.has_values:
            return True
        starts_line = self._written.endswith("\n")
        # HTML is written in one case, and the name of a key such as <Menu> is not.
        is_known = tag.name in _KNOWN and not source[1:-1].istitle()
        if not tag.attributes and tag.name in _UNPAIRED | _FORMATTING and source not in ("<B>", "<I>", "<U>", "<P>"):
            return True
        if is_known and starts_line and tag.name in _BLOCKS:
            return True
        if not (is_known or starts_line) and (yield from self._peek(_WORD_END)):
            # Speech need not wait for the paragraph's end to read "Press <Enter> to go on."
            return False
        return bool((yield from self._find_closing_tag(tag)))

    def _find_closing_tag(self, tag: _Tag) -> Scan[int]:
        """The offset just after the element's closing tag, or zero if it has none.

        An element that starts within a line, with no attributes, must close in the same paragraph.
        """
        if tag.name in self._never_closed:
            return 0
        spans_paragraphs = self._written.endswith("\n") or tag.has_values
        limit = "" if spans_paragraphs else r"|\n\n"
        # In a script, the name of its own tag is only text.
        slash = "/" if tag.name in ("script", "style") else "/?"
        pattern = regex.compile(rf"(?i)<{slash}{regex.escape(tag.name)}(?:\s[^<>]*+)?>{limit}")
        depth = 1
        offset = 0
        while depth:
            found, offset = yield from self._find(pattern, offset)
            if not found:
                self._never_closed.add(tag.name)
            if not found.strip() or depth > _DEEPEST:
                return 0
            depth += -1 if found.startswith("</") else 1
        return offset

    def _mark_edge(self, name: str) -> None:
        """Note the start or the end of an element."""
        if name in _BLOCKS:
            self._separator = ""
            self._write("\n\n")
        elif name in _CELLS:
            self._separator = ", "
        elif self._written[-1].isspace() or name not in _KNOWN | _FORMATTING | _UNPAIRED:
            self._separator = " "

    def _write(self, text: str) -> None:
        """Write text, with no blanks at the start of a line, and none doubled by the markup that was between them."""
        if self._written.endswith("\n") or (self._separator and self._written[-1].isspace()):
            text = text.lstrip(" \t")
        elif self._separator == ", ":
            text = text.lstrip()
            text = f", {text}" if text else ""
        elif self._separator and _GLUED_WORDS.fullmatch(self._written[-1] + text[0]):
            text = f" {text}"
        if not text:
            return
        self._separator = ""
        joined = _BLANK_LINES.sub("\n\n", _INDENTATION.sub("\n", self._written + text))
        self._output.append(joined[len(self._written) :])
        self._written = joined[-2:]
