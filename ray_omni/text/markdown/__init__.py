"""Turns Markdown into the text that its page would show, while the Markdown is still being written.

The work has the same two steps as on the web. `blocks` and `inline` render the Markdown as HTML, with markdown-it-py.
`page` then reads that HTML as a browser would. Each step gives out text as soon as nothing later can change it, and the
result does not depend on how the Markdown was cut into pieces.

In the visible text, a blank line ends a paragraph, a heading, an item, a table's row or a line of code.
"""

import io

import regex

from ray_omni.text.markdown.blocks import BlockRenderer
from ray_omni.text.markdown.page import PageReader

_MARKUP = regex.compile(r"(?m)[\\`*_~\[<&]|^[#>+=|:-]|(?<=^\d+)[.)]")
_PIECE_CHARACTERS = 256


class VisibleText:
    """Follows one growing text. With a `code_notice`, that sentence stands in for each fenced block of code."""

    def __init__(self, code_notice: str | None = None) -> None:
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._renderer = BlockRenderer(code_notice)
        self._page = PageReader()

    def add(self, markdown: str) -> str:
        """Take more of the Markdown, and return the visible text that is newly settled."""
        return self._page.add(self._renderer.add(self._newlines.decode(markdown)))

    def end(self) -> str:
        """Return the rest of the visible text. Later calls return nothing."""
        return self._page.add(self._renderer.end()) + self._page.end()


def visible_text(markdown: str, code_notice: str | None = None) -> str:
    """The visible text of a whole document."""
    text = VisibleText(code_notice)
    return (text.add(markdown) + text.end()).strip()


def shows_anything(markdown: str) -> bool:
    """Whether the page has any text. A long document is read only as far as its first words."""
    text = VisibleText()
    pieces = (markdown[start : start + _PIECE_CHARACTERS] for start in range(0, len(markdown), _PIECE_CHARACTERS))
    return any(text.add(piece).strip() for piece in pieces) or bool(text.end().strip())


def escape(text: str) -> str:
    """Markdown whose page shows exactly this text."""
    return _MARKUP.sub(r"\\\g<0>", text)
