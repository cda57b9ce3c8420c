"""Cuts a growing text into pieces to speak, and strips what is not meant to be read out.

A cut depends on the text alone, never on how it arrived, so a replay is cut in the same places.
"""

import re

_ABBREVIATIONS = r"Mrs?|Ms|Dr|Prof|Sr|Jr|St|Mt|Gen|Capt|Lt|Sgt|Rev|Hon|vs|approx|Fig|Vol|Inc|Ltd|e\.g|i\.e"
_CLOSERS = r"""["'”’)\]*_`]*"""
_NOT_AN_END = re.compile(rf"(?:^|\W)(?:{_ABBREVIATIONS}|[A-HJ-Z])\.$")
_SENTENCE_END = re.compile(rf"[.!?…]{_CLOSERS}$")
_CLAUSE_END = re.compile(rf"[,;:—–]{_CLOSERS}$")
#: A word, with the space after it. Full-width punctuation ends a word without one.
_WORD = re.compile(r"\s*(\S{1,200}?(?:(?<=[。！？；，])|(?=\s))|\S{200})(\s*)")
_OPENS_PHRASE = re.compile(
    r"(?:and|but|or|so|because|that|which|who|when|where|while|if|with|from|for|in|on|at|by|to)\s"
)

#: The fewest words before a cut at a comma, before a phrase, and anywhere: for the first piece, the second, and the
#: rest. The first is short to start soon, and later ones are long to sound natural.
_WORDS_BEFORE_CUT = ((1, 4, 9), (3, 10, 20), (6, 25, 40))

_MARKDOWN = [
    (r"(?m)^\s*(?:```|~~~).*$", ""),
    (r"(?m)^[\s|:]*(?:[-*_=][\s|:]*){3,}$", ""),
    (r"(?m)^\s*(?:(?:#{1,6}|[-*+•]|>+)(?:\s+|$)|\[[ xX]\]\s)+", ""),
    (r"\]\([^)]*\)", ""),
    (r"</?[a-zA-Z][^<>\s]*\s?/?>", " "),
    (r"(?<=\d)\s?\*\s?(?=\d)", " times "),
    (r"!\[|~~|#{2,}|[*`\[\]\\\ufffd\x00]", ""),
    (r"[_|]", " "),
    # The phonemiser would take these full stops for sentence ends.
    (r"\be\.g\.", "for example"),
    (r"\bi\.e\.", "that is"),
    (rf"\b({_ABBREVIATIONS}|[A-HJ-Z])\.(?=\s)", r"\1"),
    (r"\s+", " "),
]


def next_cut(text: str, pieces_before: int, final: bool) -> int | None:
    """Where the first piece of `text` ends, or None if more text could change that."""
    at_comma, at_phrase, anywhere = _WORDS_BEFORE_CUT[min(pieces_before, len(_WORDS_BEFORE_CUT) - 1)]
    position = count = 0
    while match := _WORD.match(text, position):
        word, position, count = match[1], match.end(), count + 1
        if "\n" in match[2] or word[-1] in "。！？；，" or len(word) == 200:
            return match.end(1)
        rest = text[position:]
        if not rest:
            break
        if _SENTENCE_END.search(word):
            numbers_item = count == 1 and word[:-1].isdigit()
            if not (_NOT_AN_END.search(word) or numbers_item or (word[-1] == "." and rest[0].islower())):
                return match.end(1)
        elif (
            count >= anywhere
            or (count >= at_comma and _CLAUSE_END.search(word))
            or (count >= at_phrase and _OPENS_PHRASE.match(rest))
        ):
            return match.end(1)
    return len(text) if final and text else None


def speakable(piece: str) -> str:
    """The piece without its Markdown. Empty if nothing is left to say."""
    for pattern, replacement in _MARKDOWN:
        piece = re.sub(pattern, replacement, piece)
    return piece.strip() if any(map(str.isalnum, piece)) else ""
