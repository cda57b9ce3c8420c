"""Renders growing Markdown as HTML, one line at a time.

markdown-it-py parses whole documents, and speech cannot wait for one. So the parser is given the start of each line,
which tells what kind of block the line belongs to. Only what changes the spoken words is rendered: a block's own tags
become a blank line.
"""

import html
import re

import regex
from markdown_it import MarkdownIt
from markdown_it.rules_block.html_block import HTML_SEQUENCES
from markdown_it.rules_block.table import escapedSplit
from markdown_it.token import Token

from ray_omni.text.markdown.inline import InlineRenderer, render_inline
from ray_omni.text.markdown.scanner import Scan, Scanner

_BLOCK_END = "\n\n"

#: The marks that can open a block, and the character after them.
_LINE_START = regex.compile(r"[ \t>#*+=_|:~`\d.)-]{0,200}+(?s:.)")
_TAG_NAME = regex.compile(r"[^\s>]{0,20}+(?s:.)")
_RULE_OR_UNDERLINE = regex.compile(r"[ \t>]*+[-=*_|:][-=*_|: \t]*+\n")
_BOLD_LINE = regex.compile(r"\*\*[^*]++\*\*\s*+")
_BOLD_CAPITAL = regex.compile(r"\*\*\p{Lu}")
_ALERT = regex.compile(r"\[![a-zA-Z]{1,20}\]")
_CHECKBOX = regex.compile(r"\[[ xX]\] ")
_LABEL = regex.compile(r"\[[^\]\n]{1,999}\]:")
_SOME_OF_A_LINE = regex.compile(r"[^\n]++")
_BLANKS = regex.compile(r"[ \t]*+(?=[^ \t])")

_BYTE_ORDER_MARK = regex.compile("\ufeff")
_FRONT_MATTER_START = regex.compile(r"\n{0,2}(?:---|\+\+\+)[ \t]*+\n")
_FRONT_MATTER_END = regex.compile(r"(?:---|\.\.\.|\+\+\+)\s*")
_SETTING = regex.compile(r"""(?:[\w.$@-]++(?: [\w-]++){0,2}|"[^"]++"|'[^']++')[ \t]*+(?::\s|=)""")
#: A blank line, a comment, an item of a list, a table's name, or more of a value.
_BETWEEN_SETTINGS = regex.compile(r"[\s#\[\]}]|-\s")


class _BlockParser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Only an address makes a link's definition. "[Ann]: Hello." is a line of a dialogue."""
        return not url or bool(re.search(r"[/#:]|\w\.\w", url))


# Indented text is read as prose. So a line's meaning does not depend on how deep the lists around it are.
_PARSER = _BlockParser("commonmark").disable(["code", "inline"])


class BlockRenderer(Scanner):
    def __init__(self, code_notice: str | None) -> None:
        super().__init__()
        self._code_notice = code_notice
        self._inline = InlineRenderer()
        self._quote_depth = 0
        self._is_in_table = False
        #: For each indentation of a numbered list: the last item's number as it was written, and as it is shown.
        self._item_numbers: dict[int, tuple[int, int]] = {}

    def _read(self) -> Scan[None]:
        yield from self._take_match(_BYTE_ORDER_MARK)
        yield from self._skip_front_matter()
        while (yield from self._has_more()):
            yield from self._read_line()
        self._end_block()

    def _skip_front_matter(self) -> Scan[None]:
        """Skip the settings between two rules at the start of a document. Prose between two rules stays."""
        offset = len((yield from self._peek(_FRONT_MATTER_START)))
        has_settings = False
        while offset and (line := (yield from self._peek_line(offset))):
            offset += len(line)
            if _FRONT_MATTER_END.fullmatch(line):
                self._take(offset if has_settings else 0)
                return
            if _SETTING.match(line):
                has_settings = True
            elif not _BETWEEN_SETTINGS.match(line):
                return

    def _read_line(self) -> Scan[None]:
        start = yield from self._peek_line_start()
        if _RULE_OR_UNDERLINE.fullmatch(start):
            self._take(len(start))
            self._end_block()
            self._is_in_table = "|" in start
            return
        if start[0].isalpha():
            # Most lines are plain prose, and need no parser.
            self._item_numbers.clear()
            yield from self._read_content(is_heading=False)
            return
        tokens = _PARSER.parse(start)
        self._open_containers(tokens, indentation=len(start) - len(start.lstrip()))
        leaf = next((token for token in tokens if token.type in ("inline", "fence", "html_block")), None)
        if leaf is None or not (leaf.content or leaf.type == "fence"):
            self._take(len(start))
            self._end_block()
            self._is_in_table = False
        elif leaf.type == "fence":
            self._take(len(start))
            yield from self._read_code(leaf.markup)
        else:
            # The parser gives the content without the marks before it.
            self._take(max(start.rfind(leaf.content.strip()), 0))
            yield from self._read_content(is_heading=any(token.type == "heading_open" for token in tokens))

    def _peek_line_start(self) -> Scan[str]:
        """As much of the line as the parser needs to tell what block it belongs to."""
        start = yield from self._peek(_LINE_START)
        if "```" in start or "~~~" in start:
            return (yield from self._peek_line())
        return start

    def _open_containers(self, tokens: list[Token], indentation: int) -> None:
        """End the block before a new quote or item, and write the item's number."""
        quote_depth = sum(token.type == "blockquote_open" for token in tokens)
        if quote_depth > self._quote_depth:
            self._end_block()
        self._quote_depth = quote_depth
        for token in tokens:
            if token.type == "heading_open":
                self._item_numbers.clear()
            elif token.type == "list_item_open":
                self._end_block()
                self._is_in_table = False
                if token.info:
                    self._output.append(f"{self._shown_number(int(token.info), indentation + token.level)}. ")

    def _shown_number(self, written: int, indentation: int) -> int:
        """A page counts up through a list whose items are all written as "1."."""
        last_written, last_shown = self._item_numbers.get(indentation, (None, 0))
        shown = last_shown + 1 if written == last_written else written
        self._item_numbers = {depth: last for depth, last in self._item_numbers.items() if depth < indentation}
        self._item_numbers[indentation] = (written, shown)
        return shown

    def _read_content(self, is_heading: bool) -> Scan[None]:
        """Read what is left of a line after the marks of its blocks."""
        if is_heading:
            line = self._take(len((yield from self._peek_line())))
            self._write_block(render_inline(_PARSER.parse(f"# {line}")[1].content))
        elif (yield from self._skip_definition()) or (yield from self._read_html_block()):
            pass
        elif self._is_in_table or (yield from self._peek(_SOME_OF_A_LINE)).startswith("|"):
            yield from self._read_row()
        else:
            yield from self._read_prose()

    def _skip_definition(self) -> Scan[bool]:
        """Skip a link's definition, whose address and title may each be on a line of their own."""
        label = yield from self._peek(_LABEL)
        if not label:
            return False
        if label.startswith("[^"):
            # A footnote is shown, but its label is not.
            self._take(len(label))
            self._end_block()
            return False
        lines: list[str] = []
        while len(lines) < 3 and (line := (yield from self._peek_line(sum(map(len, lines))))).strip():
            lines.append(line)
        found: dict = {}
        _PARSER.parse("".join(lines), found)
        for definition in found.get("references", {}).values():
            first, end = definition["map"]
            if first == 0:
                self._take(sum(map(len, lines[:end])))
                self._end_block()
                return True
        return False

    def _read_html_block(self) -> Scan[bool]:
        """Pass on a block of HTML as it is. A comment or a script may hold blank lines, and anything else."""
        if not (yield from self._peek(_SOME_OF_A_LINE)).startswith("<"):
            return False
        opening = yield from self._peek(_TAG_NAME)
        # The last kind of block is any tag alone on its line, which reads the same as part of a paragraph.
        ending = next((ending for start, ending, _ in HTML_SEQUENCES[:-1] if start.search(opening)), None)
        if ending is None:
            return False
        self._end_block()
        while (yield from self._has_more()):
            pieces = []
            while piece := (yield from self._take_match(_SOME_OF_A_LINE)):
                self._output.append(piece)
                pieces.append(piece)
            self._output.append(self._take(1))
            if ending.search("".join(pieces).lstrip(" \t>") if self._quote_depth else "".join(pieces).strip()):
                break
        return True

    def _read_code(self, fence: str) -> Scan[None]:
        self._write_block(html.escape(self._code_notice or ""))
        quote_marks = regex.compile(rf"(?:[ \t]*+>){{0,{self._quote_depth}}}")
        while line := self._take(len((yield from self._peek_line()))):
            code = line[quote_marks.match(line).end() :].strip()
            if code.startswith(fence) and not code.strip(fence[0]):
                return
            if self._code_notice is None:
                self._write_block(html.escape(code))

    def _read_row(self) -> Scan[None]:
        line = self._take(len((yield from self._peek_line())))
        cells = [render_inline(cell.strip()) for cell in escapedSplit(line) if cell.strip()]
        # A comma makes the voice pause between two cells.
        leading = [cell if cell.endswith(tuple(",.:;!?")) else f"{cell}," for cell in cells[:-1]]
        self._write_block(" ".join([*leading, *cells[-1:]]))

    def _read_prose(self) -> Scan[None]:
        if alert := (yield from self._take_match(_ALERT)):
            self._write_block(alert[2:-1].title())
        yield from self._take_match(_CHECKBOX)
        yield from self._take_match(_BLANKS)
        # Chat models write a heading or an item in bold, on a line that Markdown would join to the one before it.
        if (yield from self._peek(_BOLD_CAPITAL)) and not self._inline.is_waiting:
            self._end_block()
        pieces = []
        while piece := (yield from self._take_match(_SOME_OF_A_LINE)):
            self._output.append(self._inline.add(piece))
            pieces.append(piece)
        self._output.append(self._inline.add(self._take(1)))
        if _BOLD_LINE.fullmatch("".join(pieces)) and not self._inline.is_waiting:
            self._end_block()

    def _write_block(self, rendered: str) -> None:
        self._end_block()
        self._output += [rendered, _BLOCK_END]

    def _end_block(self) -> None:
        self._output += [self._inline.end(), _BLOCK_END]
