"""How a text is to be spoken: the fields that the speech route and its WebSocket share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from ray_omni.api.abilities import check_model
from ray_omni.api.loader import Loader
from ray_omni.common.blame import blaming, renaming
from ray_omni.common.errors import BadRequest
from ray_omni.media.encode import FORMATS, Encoder
from ray_omni.media.items import Audio
from ray_omni.media.limits import Limits
from ray_omni.media.voice_clips import check_clip
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.schemas.body import Body, VoiceName
from ray_omni.schemas.messages import MediaFile

SPEECH_NAMES = {"say": "input", "messages": "input", "speak": "model", "max_tokens": "max_new_tokens"}
#: What telephony services, and OpenAI's first realtime protocol, call G.711.
_G711_NAMES = {"ulaw": "pcmu", "mulaw": "pcmu", "g711_ulaw": "pcmu", "alaw": "pcma", "g711_alaw": "pcma"}
#: What vLLM-Omni's clients send as `task_type`, by where the model's voice comes from.
_TASK_TYPES = {"name": "CustomVoice", "description": "VoiceDesign", "clip": "Base"}
#: These fields have the same name and meaning in a `Request`.
_SAME_IN_REQUEST = {
    "instructions",
    "language",
    "ref_text",
    "x_vector_only_mode",
    "non_streaming_mode",
    "seed",
    "timeout_s",
}

SpeechFormat = Annotated[
    Literal["wav", "pcm16", "pcm", "mp3", "flac", "opus", "aac", "pcmu", "pcma"],
    BeforeValidator(lambda v: _G711_NAMES.get(v, v) if isinstance(v, str) else v),
]


class _TalkerSampling(Body):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None


class _ExtraParams(_TalkerSampling):
    """Where vLLM-Omni's clients put these."""

    model_config = ConfigDict(extra="forbid")


class SpeechFields(_TalkerSampling):
    #: See `Body.unsupported`.
    unsupported: ClassVar = {
        "speaker_embedding": (),
        "references": (),
        "ref_audio_2": (),
        "lang_code": (),
        "ambient_sound": (),
        "duration_seconds": (),
        "pitch": (),
        "volume": (1,),
        "volume_multiplier": (1,),
    }

    model: str | None = None
    voice: VoiceName | None = None
    speaker: VoiceName | None = None
    #: Clients send these to any voice, so a voice that cannot follow them ignores them.
    instructions: str = ""
    language: str | None = None
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    ref_audio: Annotated[str, BeforeValidator(lambda v: v[0] if isinstance(v, list) and len(v) == 1 else v)] = ""
    ref_text: str | None = None
    x_vector_only_mode: bool = False
    non_streaming_mode: bool | None = None
    read_code: bool = False
    response_format: SpeechFormat = "mp3"
    sample_rate: Annotated[int, Field(ge=8_000, le=48_000)] | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1
    seed: int | None = None
    #: The most frames that the talker may make.
    max_new_tokens: int | None = None
    ignore_eos: bool = False
    extra_params: _ExtraParams = _ExtraParams()
    timeout_s: float | None = None

    async def request_fields(self, service: Service, limits: Limits) -> dict[str, Any]:
        """The arguments of the `Request` that these fields ask for. The caller adds the text."""
        info = service.info
        rates = FORMATS[self.response_format].rates
        check_model(self.model, info)
        if self.sample_rate and rates and self.sample_rate not in rates:
            listed = ", ".join(map(str, rates))
            raise BadRequest(f"sample_rate: {self.response_format} can only have {listed}.", "sample_rate")
        task_type = _TASK_TYPES[info.voice_source]
        if self.task_type not in (None, task_type):
            raise BadRequest(f"task_type: this model's is {task_type}, not {self.task_type}.", "task_type")
        return self.model_dump(include=_SAME_IN_REQUEST) | {
            "speak": True,
            "read_code": self.read_code,
            "voice": info.unaliased(self.voice or self.speaker),
            "talker": self._sampling(info),
            "ref_audio": await self._clip(service, limits) if self.ref_audio else None,
        }

    def encoder(self, rate: int, whole: bool) -> Encoder:
        return Encoder(rate, self.response_format, self.speed, whole=whole, to_rate=self.sample_rate)

    def _sampling(self, info: ModelInfo) -> Sampling:
        own = self.model_dump(include={*_TalkerSampling.model_fields, "ignore_eos"}, exclude_defaults=True)
        given = self.extra_params.model_dump(exclude_none=True) | own
        for name in given:
            info.check_speech_option("sampling", name if name in own else f"extra_params.{name}")
        with renaming(SPEECH_NAMES):
            return Sampling(**given, max_tokens=self.max_new_tokens)

    async def _clip(self, service: Service, limits: Limits) -> Audio:
        service.info.check_speech_option("ref_audio")
        (clip,) = await Loader(service, limits, takes={"audio"}).load([MediaFile("audio", self.ref_audio, "ref_audio")])
        assert isinstance(clip, Audio)
        with blaming("ref_audio"):
            check_clip(clip)
        return clip
