"""Strips what is written for the eye: Markdown, HTML and a model's reasoning."""

import html
from collections.abc import Callable

import regex

_RULES: list[tuple[str, str | Callable[[regex.Match], str]]] = [
    (r"^(?:```|~~~).*", ""),
    (r"^[ |:]*+(?:[-*_=][ |:]*+){3,}+$", ""),
    (r"^(?:(?:#{1,6}|[-*+•]|>++)(?: |$)|\[[ xX]\] )++", ""),
    (r"\]\((?:[^()]|\([^()]*+\))*+\)|\[\^\w+\]:?", ""),
    (r"<(https?://[^<> ]++|[^<> @]++@[^<> ]++)>", r"\1"),
    (r"""</?[a-zA-Z][^<> ]*+(?: [\w-]++=(?:"[^"<>]*+"|'[^'<>]*+'))*+ ?/?>""", " "),
    (r"&(?:[a-zA-Z]{2,8}|#\d{1,6}|#x[\da-fA-F]{1,5});", lambda match: html.unescape(match[0])),
    # Dollar signs around a formula are not money.
    (r"\$\$|(?<!\w)\$(?=[a-zA-Z\\]|[^$]{0,80}[=^\\])(?! )([^$]{1,80})(?<! )\$(?!\w)", r"\1"),
    (r"\\[dt]?frac\{([^{}]*+)\}\{([^{}]*+)\}", r" \1/\2"),
    (r"\\(?:text|mathrm|mathbf|boxed|left|right)\b|\\[()]", ""),
    (r"(?<=\d) ?\* ?(?=\d)|\\(?:times|cdot)\b", " × "),
    (r"!\[|~~|#{2,}|[*`\[\]\\]|(?<=\^)\{|\}", ""),
    (r"^\| ?| ?\|$", ""),
    (r"(?<![,.:;!?]) \| ", ", "),
    # An underscore within a word may be part of an address.
    (r"[|{]|(?<![^\W_])_++|_++(?![^\W_])", " "),
]
_MARKUP = [(regex.compile(pattern), replacement) for pattern, replacement in _RULES]
#: A tag in quotes is being talked about.
_OPENS, _CLOSES = regex.compile(r"""(?<![`"'“‘])<think(?:ing)?>"""), regex.compile(r"</think(?:ing)?>")


def without_markup(clause: str) -> str:
    for pattern, replacement in _MARKUP:
        clause = pattern.sub(replacement, clause)
    return clause


class ReasoningFilter:
    """Takes the <think> blocks out of a growing text. What may be the start of a tag is held back until it is known."""

    def __init__(self) -> None:
        #: The last character that was settled, then what is held back.
        self._held = " "
        self._inside = False

    def add(self, more: str) -> str:
        text, at, kept = self._held + more, 1, []
        while True:
            tag = (_CLOSES if self._inside else _OPENS).search(text, at, partial=True)
            end = tag.start() if tag else len(text)
            if not self._inside:
                kept.append(text[at:end])
            if not tag or tag.partial:
                self._held = text[end - 1 :]
                return "".join(kept)
            kept.append("\n\n")
            at, self._inside = tag.end(), not self._inside

    def end(self) -> str:
        rest, self._held = self._held[1:], " "
        return "" if self._inside else rest
