"""How bad it is to end a line or a cue between two words."""

import regex

from ray_omni.text.sentences import ABBREVIATION, Ending, Lookahead, ending

AT_SENTENCE = 0
_AT_CLAUSE = 2
_BEFORE_CONJUNCTION = 4
_BEFORE_PREPOSITION = 6
_ELSEWHERE = 12
_INSIDE_PHRASE = 40
#: A silence of this length is heard as the end of a phrase, whatever the words are.
_PAUSE_S = 0.4
#: This much before a capital ends a sentence that has no full stop, such as a heading.
_LONG_PAUSE_S = 0.5


def _words(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


# These short words lean on the word after them. The first line of each is English, and the second has Spanish, French,
# German, Italian and Portuguese.
_CONJUNCTIONS = _words(
    "and but or nor because that which who whose when where while if although unless whether than as",
    "y pero que porque cuando aunque si et mais ou qui quand und aber oder dass weil wenn e ma che perché quando",
)
_PREPOSITIONS = _words(
    "to of in on at by for with from into onto upon about between without under during through against",
    "de del en con por para al à dans avec pour sur du des mit von für auf zu im aus bei di da per nel em com",
)
_DETERMINERS = _words(
    "a an the my your our their his its every each very i we they he she",
    "el la los las un una su sus mi le les une der die das den dem ein eine einen einem il lo gli o os um uma",
)
_AUXILIARIES = _words("is are was were be been has have had will would can could should may might must not")
_TITLE = regex.compile(rf"{ABBREVIATION}\.")
_NAME_OR_NUMBER = regex.compile(r"\p{Lu}\p{Ll}+|[\d.,]*\d")
_CLOSING_MARK = regex.compile(r"[\p{Pe}\p{Pf},.;:!?%»。、，！？]")


def break_cost(before: str, word: str, after: str, silence_s: float) -> float:
    """The cost of a break after `word`. `before` is some text that ends with it, and `after` is the next word."""
    last = word.strip()
    first = after.strip()
    if _CLOSING_MARK.match(first) and not first[1:2].isdigit():
        return _INSIDE_PHRASE
    found = ending(before, Lookahead(f"{after} ", 0, has_ended=True))
    if found == Ending.NOTHING and silence_s >= _LONG_PAUSE_S and first[:1].isupper() and not _leans_forward(last):
        return AT_SENTENCE
    if found != Ending.NOTHING:
        return AT_SENTENCE if found == Ending.SENTENCE else _AT_CLAUSE
    if _leans_forward(last):
        return _INSIDE_PHRASE
    if silence_s >= _PAUSE_S:
        return _AT_CLAUSE
    if last.lower() in _AUXILIARIES:
        return _INSIDE_PHRASE / 2
    if first.lower() in _CONJUNCTIONS:
        return _BEFORE_CONJUNCTION
    if first.lower() in _PREPOSITIONS and first.lower() != "of":
        return _BEFORE_PREPOSITION
    if first.lower() in _DETERMINERS or first.lower() in _AUXILIARIES:
        return (_BEFORE_PREPOSITION + _ELSEWHERE) / 2
    is_one_name = _NAME_OR_NUMBER.fullmatch(last) and (last[0].isdigit() or first[:1].isupper())
    return _INSIDE_PHRASE / 2 if is_one_name else _ELSEWHERE


def _leans_forward(word: str) -> bool:
    is_short_word = any(word.lower() in words for words in (_CONJUNCTIONS, _PREPOSITIONS, _DETERMINERS))
    return is_short_word or bool(_TITLE.fullmatch(word))
