"""Finds the code for a model. To add a model, write its folder and give it a line in `MODELS`."""

import pkgutil
from typing import NamedTuple, TypeVar

from ray_omni.common.errors import ConfigError
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.loading.hub import MissingFile
from ray_omni.models.causal_lm.recognition import why_not_a_chat_model
from ray_omni.models.piper.names import HUB as PIPER_HUB
from ray_omni.models.piper.names import is_voice_name
from ray_omni.parts.cascade import Cascade, Member
from ray_omni.parts.family import Family
from ray_omni.parts.listener import Listener
from ray_omni.parts.part import ModelPart, PartConfig
from ray_omni.parts.thinker import Thinker
from ray_omni.parts.voice import Voice
from ray_omni.pipeline.settings import Settings

S = TypeVar("S", bound=Settings)


class Entry(NamedTuple):
    #: What an error message calls these models.
    title: str
    #: A listener, a thinker, a voice or a whole family, as "module:Class". It is imported only if it is used.
    path: str


#: The entries by `model_type` in config.json. A Piper voice has no such file, and is known by its name.
MODELS = {
    "qwen3_omni_moe": Entry("Qwen3-Omni", "ray_omni.models.qwen3_omni.family:Qwen3Omni"),
    "qwen2_5_omni": Entry("Qwen2.5-Omni", "ray_omni.models.qwen2_5_omni.family:Qwen25Omni"),
    "qwen3_tts": Entry("Qwen3-TTS", "ray_omni.models.qwen3_tts.voice:Qwen3Tts"),
    "whisper": Entry("Whisper", "ray_omni.models.whisper.listener:Whisper"),
    "parakeet_tdt": Entry("Parakeet TDT", "ray_omni.models.parakeet.listener:Parakeet"),
    "idefics3": Entry("SmolVLM", "ray_omni.models.smolvlm.thinker:SmolVlm"),
    "style_text_to_speech_2": Entry("Kokoro", "ray_omni.models.kokoro.voice:Kokoro"),
    "piper": Entry("Piper voices", "ray_omni.models.piper.voice:Piper"),
}
_CHAT_MODELS = Entry("causal language models with a chat template", "ray_omni.models.causal_lm.thinker:CausalLm")
_REMOTE = Entry("remote thinkers", "ray_omni.models.remote.thinker:RemoteThinker")

#: A thinker gets these parts around it, unless `stages.listener.model` or `stages.talker.model` names another.
DEFAULT_LISTENER = "openai/whisper-base"
DEFAULT_VOICE = PIPER_HUB


def open_family(settings: Settings) -> Family:
    """The family that serves these settings. It reads config files only, and refuses a model that is not served."""
    kind = _find_class(PartConfig(settings, settings.model))
    if issubclass(kind, Family):
        return kind(settings)
    members = [Member(kind, settings.model)]
    if issubclass(kind, Thinker):
        listener = _members_in(settings, "listener", Listener, DEFAULT_LISTENER)
        voice = _members_in(settings, "talker", Voice, DEFAULT_VOICE)
        members = [*listener, *members, *voice]
    return Cascade(members, settings)


def pin_revisions(settings: S) -> S:
    """Settings under which every replica, whenever it starts, loads the files that the hub has now."""
    return settings.model_copy(update={"revisions": settings.revisions | open_family(settings).commits()})


def _members_in(settings: Settings, stage: str, role: type[Listener] | type[Voice], default: str) -> list[Member]:
    """The part that a stage's block names, in a list. The list is empty if the block says `model: null`."""
    block = settings.stages.get(stage) or {}
    model = block.get("model", default)
    if model is None:
        return []
    config = PartConfig(settings, model, named_in=stage)
    if not isinstance(model, str) or not model:
        raise ConfigError(f"{config.key}: expected a hub id, a folder or null")
    kind = _find_class(config)
    if not issubclass(kind, role):
        raise ConfigError(f"{config.key}: {model} is not a {role.__name__.lower()}")
    return [Member(kind, model, named_in=stage)]


def _find_class(config: PartConfig) -> type[Family] | type[ModelPart]:
    try:
        entry = _find_entry(config)
    except ConfigError as error:
        # The code that reads files blames `model`, since it does not know which key named them.
        cause = str(error).removeprefix("model: ")
        if cause == str(error):
            raise
        raise ConfigError(f"{config.key}: {cause}") from error
    return pkgutil.resolve_name(entry.path)


def _find_entry(config: PartConfig) -> Entry:
    thinker_block = config.settings.stages.get("thinker") or {}
    if "base_url" in thinker_block and not config.named_in:
        return _REMOTE
    if is_voice_name(config.model):
        return MODELS["piper"]
    checkpoint = Checkpoint(config.model, config.revision)
    try:
        model_type = checkpoint.json("config.json").get("model_type")
    except MissingFile:
        if checkpoint.is_folder:
            raise _refusal(config, "has no config.json") from None
        unknown = "is neither a folder nor a model on the hub that has a config.json. Check its spelling"
        raise _refusal(config, unknown) from None
    if model_type in MODELS:
        return MODELS[model_type]

    if cause := why_not_a_chat_model(checkpoint, on_vllm=thinker_block.get("engine") == "vllm"):
        raise _refusal(config, cause)
    return _CHAT_MODELS


def _refusal(config: PartConfig, cause: str) -> ConfigError:
    titles = ", ".join(entry.title for entry in MODELS.values())
    return ConfigError(f"model: {config.model} {cause}. These are served: {titles} and {_CHAT_MODELS.title}.")
