"""What a narration says in place of a fenced block of code."""

#: These are model-written. Any other language gets the English sentence.
_NOTICES = {
    "de": "Ein Codeblock wird übersprungen.",
    "en": "A block of code is skipped.",
    "es": "Se omite un bloque de código.",
    "fr": "Un bloc de code est omis.",
    "it": "Un blocco di codice viene omesso.",
    "ja": "コードは省略します。",
    "ko": "코드는 생략합니다.",
    "nl": "Een codeblok wordt overgeslagen.",
    "pl": "Blok kodu zostaje pominięty.",
    "pt": "Um bloco de código foi omitido.",
    "ru": "Блок кода пропущен.",
    "zh": "此处省略代码。",
}


def notice_in(language: str | None) -> str:
    """`language` is a code such as "de"."""
    return _NOTICES.get(language or "en", _NOTICES["en"])
