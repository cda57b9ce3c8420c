"""What a chat model's generation_config.json asks of the thinker. A key that changes a token is used or refused.

Limits on the length, such as `max_new_tokens`, are not read. An answer's length is up to the request.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_omni.common.checks import check_number, is_text, require
from ray_omni.common.errors import BadRequest, ConfigError
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.pipeline.protocol.request import Sampling

#: The thinker samples with these values where the checkpoint gives none.
_MILD_SAMPLING = {"temperature": 0.7, "top_p": 1.0, "top_k": 50, "repetition_penalty": 1.0}
#: Keys that would change transformers' tokens and that we lack, each with the value that changes nothing.
_UNSUPPORTED: Mapping[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
_KNOWN_KEYS = {"do_sample", "eos_token_id", "stop_strings", "suppress_tokens", *_MILD_SAMPLING, *_UNSUPPORTED}


class GenerationConfig:
    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        """`overrides` replace the checkpoint's values. None stands for a key that is not set."""
        if unknown := sorted(overrides.keys() - _KNOWN_KEYS):
            raise ConfigError(f"stages.thinker.generation_config.{unknown[0]}: the thinker does not read this key")
        stored = checkpoint.json("generation_config.json", optional=True) or _from_model_config(checkpoint)
        given = {**stored, **overrides}
        values = {key: value for key, value in given.items() if value is not None}
        try:
            _check_values(values)
            # A null turns that filter off, as in transformers, so it does not get the mild value.
            sampling = Sampling(**{name: given.get(name, mild) for name, mild in _MILD_SAMPLING.items()})
        except BadRequest as error:
            key = f"stages.thinker.generation_config.{error.param}"
            if error.param in overrides:
                raise ConfigError(f"{key}: {error}") from None
            cure = f"To serve it without, set {key} to null."
            raise ConfigError(f"model: in the generation config of {checkpoint.name}, {error} {cure}") from None

        self.sampling = replace(sampling, temperature=0) if values.get("do_sample") is False else sampling
        self.eos_tokens: list[int] = _as_list(values.get("eos_token_id", []))
        self.stop_strings: list[str] = _as_list(values.get("stop_strings", []))
        self.suppressed_tokens: list[int] = _as_list(values.get("suppress_tokens", []))


def _check_values(values: Mapping[str, Any]) -> None:
    """Raise `BadRequest` with the key at fault, as `Sampling` does for its own fields."""
    for key, harmless in _UNSUPPORTED.items():
        if values.get(key, harmless) != harmless:
            raise BadRequest(f"{key} is not supported.", key)
    require(isinstance(values.get("do_sample", True), bool), "do_sample", "true or false")
    stop_strings = _as_list(values.get("stop_strings", []))
    require(all(is_text(text) and text for text in stop_strings), "stop_strings", "texts that are not empty")
    for key in ("eos_token_id", "suppress_tokens"):
        for token in _as_list(values.get(key, [])):
            check_number(token, key, 0, 2**31, whole=True)


def _from_model_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Without a file of their own, transformers takes these keys from config.json, or from its text model's part."""
    config = checkpoint.json("config.json")
    sections = (config.get("text_config") or {}, config)
    return {key: value for section in sections for key, value in section.items() if value is not None}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
