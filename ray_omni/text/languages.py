"""The names and codes by which callers ask for a language."""

import re

#: Whisper's table has one code for each language. These are other codes that browsers and phones send.
_OTHER_CODES = {"nb": "no", "jv": "jw", "fil": "tl", "filipino": "tl", "iw": "he", "in": "id", "ji": "yi", "cmn": "zh"}


def language_code(language: str | None) -> str | None:
    """Whisper's code for an English name or a tag such as pt-BR, or None for "auto" or nothing.

    A language that Whisper does not know keeps its own code or name, in lower case.
    """
    # The import is late because it takes seconds, and most processes never need it.
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = re.split("[-_]", (language or "").strip().lower())[0]
    if name in ("", "auto"):
        return None
    return _OTHER_CODES.get(name) or TO_LANGUAGE_CODE.get(name, name)


def language_name(language: str | None) -> str | None:
    """The English name, in lower case, of a language that is given as `language_code` takes it."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    code = language_code(language)
    return LANGUAGES.get(code, code)
