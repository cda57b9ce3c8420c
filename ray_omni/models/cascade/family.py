from functools import cached_property

import torch

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.torch.text_engine import TextModel
from ray_omni.models.cascade.frontend import CascadeFrontend
from ray_omni.models.cascade.reference import ChatReference
from ray_omni.models.chat.format import ChatFormat
from ray_omni.models.chat_family import ChatFamily
from ray_omni.models.family import StageSpec
from ray_omni.models.piper.family import Piper, PiperSettings
from ray_omni.models.quantised import Scheme
from ray_omni.models.replica import Replica
from ray_omni.models.speaker import Speaker
from ray_omni.models.whisper.family import ListenerSettings, Whisper
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.settings import Pool, Settings


class Cascade(ChatFamily):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        listener = self.stage_settings("listener", ListenerSettings)
        self._whisper = Whisper(listener.model, settings)
        self._speaker, speaking = self._open_speaker()
        self.declare(self._whisper.stage(listener), self.thinker_stage(), *speaking)

    def _open_speaker(self) -> tuple[Speaker, list[StageSpec]]:
        if "model" not in (self.settings.stages.get("talker") or {}):
            voices = self.stage_settings("talker", PiperSettings)
            piper = Piper(voices.voices, self.settings)
            return piper, piper.stages(voices, self.stage_settings("vocoder", Pool))
        # Imported late, since its transformers models would slow the start of every process of a Piper cascade.
        from ray_omni.models.qwen3_tts.family import CascadeTtsSettings, Qwen3Tts

        talker = self.stage_settings("talker", CascadeTtsSettings)
        tts = Qwen3Tts(talker.model, talker, self)
        if key := tts.missing_key():
            raise ConfigError(f"{key}: {talker.model} has no voice of its own, so a cascade needs this key")
        return tts, tts.stages

    @cached_property
    def chat(self) -> ChatFormat:
        # Imported late, since transformers takes seconds and Piper's replicas never need it.
        from ray_omni.models.chat.tokenizer import load_chat_tokenizer

        tokenizer = load_chat_tokenizer(self.checkpoint)
        return ChatFormat(tokenizer, tokenizer.get_chat_template(), self.max_positions() - 1, typed_parts=False)

    def frontend(self) -> CascadeFrontend:
        return CascadeFrontend(self, self._whisper, self._speaker)

    def commits(self) -> dict[str, str]:
        return super().commits() | self._whisper.checkpoint.commit() | self._speaker.commits()

    def download(self) -> None:
        super().download()
        self._whisper.checkpoint.download_weights()
        self._speaker.download()

    def max_positions(self) -> int:
        from transformers import AutoConfig

        return self.checkpoint.pretrained(AutoConfig).get_text_config().max_position_embeddings

    def check_files(self) -> None:
        super().check_files()
        if "auto_map" in self.checkpoint.json("config.json"):
            self.max_positions()  # Reading the config refuses a model that needs its custom code.
        self._whisper.check_files("stages.listener.model")

    def thinker_footprint(self, replica: Replica, scheme: Scheme | None) -> Footprint:
        from ray_omni.models.cascade.chat_model import chat_footprint

        return chat_footprint(self.checkpoint, replica, scheme)

    def text_model(self, replica: Replica) -> TextModel:
        from ray_omni.models.cascade.chat_model import load_chat_model

        return load_chat_model(self.checkpoint, self.max_positions(), replica, self.thinker.quantization)

    def reference(self, device: torch.device) -> ChatReference:
        return ChatReference(self.checkpoint, device, self.dtype_on(device), self.generation.suppressed_tokens)
