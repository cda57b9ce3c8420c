"""Renders the growing content of a paragraph as HTML.

Plain text passes straight through. From a character that may be markup, the text is held until the end of a word at
which no link, code, tag or strikethrough is still open. markdown-it-py then renders that segment by itself.
"""

import re
from typing import Any

import regex
from markdown_it import MarkdownIt
from markdown_it.common import html_re
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_MAY_BE_MARKUP = re.compile(r"[\\`*_~\[<&]|!(?=\[|\Z)")
#: Chinese and Japanese have no spaces, so their punctuation also ends a segment.
_SEGMENT_END = re.compile(r"[\s。！？；，]")
_TAG = regex.compile(f"{html_re.open_tag}|{html_re.close_tag}|{html_re.comment}")
_OPENER = re.compile(r"[`\[]|~~")
_FOOTNOTE_MARK = re.compile(r"\[\^[\w-]+\]")
#: An index after a name, as in "row[i][j]", or a run of citations, as in "[1][2]". Neither is a link.
_INDEXES = re.compile(r"(?:(?<=[a-zA-Z\d_)])(?:\[(?!\^)[^\[\]]*\])+|(?:\[\d+\]){2,})(?![(\[])")
#: A segment that stays open is parsed again at each word. These bound that work: so many characters in all, and so
#: many times the segment's length.
_PARSED_CHARACTERS = 2000
_PARSED_LENGTHS = 3
#: A segment with this many marks is rendered as it stands, since the parser would hold up other requests.
_MOST_MARKS = 500


def _emphasis_mark(state: StateInline, silent: bool) -> bool:
    """Drop a run of asterisks or underscores that can open or close emphasis.

    Emphasis does not change the words, so speech need not wait to see whether the run has a partner.
    """
    mark = state.src[state.pos]
    if silent or mark not in "*_":
        return False
    run = state.scanDelims(state.pos, mark == "*")
    end = state.pos + run.length
    neighbours = state.src[state.pos - 1] + state.src[end : end + 1]
    is_operator = re.fullmatch(r"[a-zA-Z\d)][a-zA-Z\d(]" if run.length == 1 else r"\d\d", neighbours)
    if is_operator or not (run.can_open or run.can_close):
        state.pending += mark * run.length
    state.pos = end
    return True


def _brackets(state: StateInline, silent: bool) -> bool:
    """Take the brackets that are no link: a footnote's mark is dropped, and an index is kept as it is written."""
    if found := _FOOTNOTE_MARK.match(state.src, state.pos, state.posMax):
        state.pos = found.end()
    elif found := _INDEXES.match(state.src, state.pos, state.posMax):
        if not silent:
            state.push("text_special", "", 0).content = found[0]
        state.pos = found.end()
    return bool(found)


class _AnyReference(dict[str, Any]):
    """A link's definition comes at the end of a document, long after the link is spoken. So every label counts."""

    def get(self, label: str, default: Any = None) -> dict[str, str]:
        return {"href": "", "title": ""}


class _InlineParser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """No address is ever opened, and one that was refused would be read aloud."""
        return True


_PARSER = _InlineParser("commonmark").enable("strikethrough")
_PARSER.inline.ruler.at("emphasis", _emphasis_mark)
_PARSER.inline.ruler.before("link", "brackets", _brackets)


class InlineRenderer:
    def __init__(self) -> None:
        #: The character before the held text. It tells whether a mark there is inside a word.
        self._before = " "
        self._held = ""
        #: How much of the held text has been searched for the end of a segment, and how much has been parsed in all.
        self._searched = 0
        self._parsed = 0
        self._marks = 0

    @property
    def is_waiting(self) -> bool:
        """Whether some markup is still open."""
        return bool(self._held)

    def add(self, more: str) -> str:
        """Take more of the paragraph, and return the HTML that it settles."""
        self._held += more
        output = []
        while True:
            mark = _MAY_BE_MARKUP.search(self._held)
            output.append(self._take(mark.start() if mark else len(self._held)))
            rendered = self._render_next_segment()
            if rendered is None:
                return "".join(output)
            output.append(rendered)

    def end(self) -> str:
        """End the paragraph. Markup that is still open is rendered as the characters that it is made of."""
        tokens = _parse(self._before, self._held) if self._held else []
        self._take(len(self._held))
        self._before = " "
        return _render(tokens)

    def _render_next_segment(self) -> str | None:
        """The HTML of the segment that the held text starts with, or None until its end has come."""
        for found in _SEGMENT_END.finditer(self._held, self._searched):
            length = found.end()
            self._marks += len(_MAY_BE_MARKUP.findall(self._held, self._searched, length))
            self._searched = length
            is_overfull = self._marks > _MOST_MARKS
            if is_overfull or self._parsed <= _PARSED_CHARACTERS + _PARSED_LENGTHS * length:
                self._parsed += length
                tokens = _parse(self._before, self._held[:length])
                if is_overfull or not _is_open(self._held[:length], tokens):
                    self._take(length)
                    return _render(tokens)
        return None

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        if taken:
            self._before = taken[-1]
            self._held = self._held[length:]
            self._searched = 0
            self._parsed = 0
            self._marks = 0
        return taken


def render_inline(content: str) -> str:
    renderer = InlineRenderer()
    return renderer.add(content) + renderer.end()


def _parse(before: str, segment: str) -> list[Token]:
    # The parser is shown the character before the segment, or a full stop for one that would itself be markup.
    context = before if before.isalnum() or before == ")" else " " if before.isspace() else "."
    tokens = _PARSER.inline.parse(context + segment, _PARSER, {"references": _AnyReference()}, [])
    if tokens and tokens[0].type == "text":
        tokens[0].content = tokens[0].content.removeprefix(context)
    return tokens


def _is_open(segment: str, tokens: list[Token]) -> bool:
    """Whether the parser has left as text something that later words could turn into markup."""
    text = " ".join(token.content for token in tokens if token.type == "text")
    is_in_address = "](" in segment and segment.count("(") > segment.count(")")
    is_in_tag = "<" in text and any(tag.partial and tag[0] for tag in _TAG.finditer(segment, partial=True))
    return bool(_OPENER.search(text)) or is_in_address or is_in_tag


def _render(tokens: list[Token]) -> str:
    for token in tokens:
        if token.type == "text_special":
            token.type = "text"
    return _PARSER.renderer.render(tokens, _PARSER.options, {})
