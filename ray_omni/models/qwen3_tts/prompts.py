"""What the talker is told: its text, and the prompt that opens each passage."""

from typing import Any

from tokenizers import Tokenizer
from transformers import Qwen2Tokenizer

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.text.passages import Passages


class TextReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        full = checkpoint.pretrained(Qwen2Tokenizer).backend_tokenizer
        # Without the added tokens, so that a control token in a text stays text.
        self._tokenizer = Tokenizer(full.model)
        self._tokenizer.normalizer = full.normalizer
        self._tokenizer.pre_tokenizer = full.pre_tokenizer

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def passages(self, size: int, code_notice: str | None = None) -> Passages:
        return Passages(self.tokenize, size, code_notice)


def opening(
    config: dict[str, Any], reader: TextReader, instructions: str, language: str | None, voice: list[int | None]
) -> list[tuple[int, int | None]]:
    """The token and the code, if any, at each position of the prompt.

    `voice` has a speaker's code, or a None where a clone's embedding goes. It is empty for a designed voice.
    """
    own = config["talker_config"]
    start = config["im_start_token_id"]
    end = config["im_end_token_id"]
    tokens = []
    if instructions:
        tokens += [start, *reader.tokenize(f"user\n{instructions}"), end, *reader.tokenize("\n")]
    tokens += [start, *reader.tokenize("assistant\n")]
    thought = [own["codec_language_id"][language]] if language else []
    mode = own["codec_think_id" if language else "codec_nothink_id"]
    codes = [mode, own["codec_think_bos_id"], *thought, own["codec_think_eos_id"], *voice]
    return [
        *((token, None) for token in tokens),
        *((config["tts_pad_token_id"], code) for code in codes),
        (config["tts_bos_token_id"], own["codec_pad_id"]),
    ]
