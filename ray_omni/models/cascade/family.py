from collections.abc import Sequence
from typing import ClassVar

from transformers import AutoConfig, AutoTokenizer

from ray_omni.engines.torch.text_engine import TextModel
from ray_omni.models.cascade.chat_model import load_chat_model
from ray_omni.models.cascade.reference import ChatReference
from ray_omni.models.chat import ChatFormat
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Family, Replica, at_rate
from ray_omni.models.piper import voice as piper
from ray_omni.models.piper.talker import PiperTalker
from ray_omni.models.piper.vocoder import PiperVocoder
from ray_omni.models.whisper import listener
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.messages import MediaItem, Prompt
from ray_omni.pipeline.protocol.request import Audio, Message
from ray_omni.pipeline.settings import Settings
from ray_omni.pipeline.worker.stage import Stage
from ray_omni.stages.vocoder import VocoderStage


class Cascade(Family):
    samples_codes = False
    reference_class = ChatReference
    unused_keys = ("talker.prefill", "talker.first_audio", "vocoder.blocks_back", "vocoder.blocks_ahead")
    gpu_shares: ClassVar = {"thinker": 0.85, "listener": 0.15}

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.name)
        if not tokenizer.chat_template:
            raise ConfigError(f"model: {settings.model} has no chat template, so it is not a chat model")
        self.chat = ChatFormat(tokenizer, tokenizer.get_chat_template(), typed_parts=False)
        self.defaults = {"thinker": self.thinker_defaults()}
        self._voices = {voice.name: voice for voice in map(piper.Voice, settings.stages.talker.voices)}
        rates = {voice.sample_rate for voice in self._voices.values()}
        if len(rates) > 1:
            raise ConfigError(f"stages.talker.voices: all need one sample rate, but they have {sorted(rates)}")
        self._context = AutoConfig.from_pretrained(checkpoint.name).get_text_config().max_position_embeddings
        self.info = ModelInfo(settings.model, tuple(self._voices), rates.pop(), frozenset({"audio"}), self._context - 1)
        self.frame_seconds = piper.FRAME_SAMPLES / self.info.sample_rate

    @classmethod
    def stages_of(cls, checkpoint: Checkpoint) -> tuple[str, ...]:
        return ("listener", "thinker", "talker", "vocoder")

    def prompt(self, messages: Sequence[Message], speak: bool) -> Prompt:
        return Prompt(self.chat.prompt(messages))

    def download(self) -> None:
        super().download()
        Checkpoint(self.settings.stages.listener.model).download_weights()
        for voice in self._voices.values():
            voice.file(".onnx")

    def clips(self, clips: Sequence[Audio]) -> Prompt:
        return Prompt(
            [], media=[MediaItem("audio", at_rate(clip, listener.SAMPLE_RATE), [], [], b"") for clip in clips]
        )

    def text_model(self, replica: Replica) -> TextModel:
        return load_chat_model(self.checkpoint.name, self._context, replica, self.settings.stages.thinker.quantization)

    def speech_stage(self, replica: Replica) -> Stage:
        if replica.name == "listener":
            return listener.Listener(self.settings.stages.listener.model, replica)
        if replica.name == "talker":
            return PiperTalker(self._voices, self.frame_seconds, replica.pool.threads or 1)
        return VocoderStage(PiperVocoder(self._voices, self.info.sample_rate, replica.pool.threads or 1))
