"""How Piper's voices are named, and where the hub keeps each."""

import re
from pathlib import Path

HUB = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"[a-z]{2,3}_[A-Z]{2}-\w+-(x_low|low|medium|high)")


def is_voice_name(model: str) -> bool:
    """Whether `model` is a voice's name, such as en_US-john-medium, or its file, or the hub's whole collection."""
    if Path(model).is_dir():
        return False
    return model == HUB or model.endswith(".onnx") or bool(_VOICE_NAME.fullmatch(model))


def hub_filename(voice: str, suffix: str) -> str:
    """Raises `ValueError` for a name that does not have a voice's three parts."""
    locale, speaker, quality = voice.split("-")
    language = locale.partition("_")[0]
    return f"{language}/{locale}/{speaker}/{quality}/{voice}{suffix}"
