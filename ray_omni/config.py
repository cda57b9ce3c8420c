"""The `args` of the Serve application. docs/configuration.md explains each key."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, IPvAnyAddress, NonNegativeFloat, StringConstraints

from ray_omni.common.errors import BadRequest, ConfigError
from ray_omni.common.section import NULL_IS_EMPTY, Section, parse_section
from ray_omni.media.limits import Limits
from ray_omni.media.smart_turn import TurnModel
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.settings import Placement, Settings

_Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9_.-]+)(:[0-9]+)?")


def _as_list(value: Any) -> Any:
    """A key that takes a list also takes one item, or null."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _as_origin(text: str) -> str:
    """The origin as a browser writes it: in lower case, with no default port and no final slash."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ValueError(f'expected "*", or a scheme and a host such as https://app.example.com:8443, but got {text!r}')
    if origin.startswith("https://"):
        return origin.removesuffix(":443")
    if origin.startswith("http://"):
        return origin.removesuffix(":80")
    return origin


_Origin = Annotated[_Label, AfterValidator(_as_origin)]


class IngressSettings(Placement):
    #: With a port, each replica serves HTTP there itself, beside Serve's proxy.
    port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    host: _Label = "127.0.0.1"
    #: For how long a replica that is being stopped still takes connections there, while load balancers learn of that.
    lame_duck_s: NonNegativeFloat = 0


class IceServer(Section):
    #: A STUN or TURN server, such as "turn:turn.example.com:3478".
    url: Annotated[str, Field(pattern=r"^(stun|turns?):[^\s/]+$")]
    username: str | None = None


class WebRtcSettings(Section):
    #: Where a call's UDP socket is bound. With None, it is the address at which the call's request arrived.
    bind_address: IPvAnyAddress | None = None
    #: The address that callers are told in its place, behind a NAT that keeps the ports.
    public_address: IPvAnyAddress | None = None
    ice_servers: Annotated[tuple[IceServer, ...], BeforeValidator(_as_list)] = ()


class Config(Settings):
    #: What clients call the model, in place of `model`. Replies have the first.
    served_model_name: Annotated[tuple[_Label, ...], BeforeValidator(_as_list)] = ()
    #: More names for the model's voices, such as OpenAI's.
    voice_aliases: Annotated[dict[_Label, _Label], NULL_IS_EMPTY] = Field(default_factory=dict)
    #: Whether a deployment with no API key serves other machines too.
    allow_anonymous: bool = False
    #: The sites whose pages may call the API from a browser, besides those on loopback.
    allowed_origins: Annotated[tuple[_Origin, ...], BeforeValidator(_as_list)] = ()
    ingress: IngressSettings = IngressSettings()
    webrtc: WebRtcSettings = WebRtcSettings()
    #: What a chat request gets if it does not say.
    default_modalities: tuple[Literal["text", "audio"], ...] = ("text",)
    limits: Limits = Limits()
    #: Smart Turn, for `semantic_vad`: a hub id or an .onnx file. With None, a silence timer stands in.
    turn_model: str | None = "pipecat-ai/smart-turn-v3"
    #: An OpenTelemetry collector that takes OTLP over HTTP. With None, no span is made.
    otlp_traces_endpoint: Annotated[str, Field(pattern=r"^https?://[^/\s]+\S*$")] | None = None

    def open_turn_model(self) -> TurnModel:
        return TurnModel(self.turn_model, self.revision_of(self.turn_model or ""))

    def named(self, info: ModelInfo) -> ModelInfo:
        """The model under the names that this config gives it and its voices."""
        aliases: dict[str, str] = {}
        for alias, voice in self.voice_aliases.items():
            if alias.casefold() in (*aliases, *map(str.casefold, info.voice_names())):
                raise ConfigError(f"voice_aliases.{alias}: a voice has this name already")
            try:
                aliases[alias.casefold()] = info.voice(voice)
            except BadRequest as error:
                raise ConfigError(f"voice_aliases.{alias}: {error}") from None
        name, *others = dict.fromkeys(self.served_model_name or [info.name])
        return replace(info, name=name, other_names=tuple(others), voice_aliases={**info.voice_aliases, **aliases})


def parse_config(args: Mapping[str, Any]) -> Config:
    """Check all of `args` but the blocks under `stages`, which are the family's to check.

    A dotted key, as a command line gives it, sets a nested one.
    """
    tree: dict[str, Any] = {}
    for key, value in sorted(args.items(), key=lambda item: str(item[0])):
        *parents, leaf = str(key).split(".")
        branch = tree
        for parent in parents:
            child = branch.get(parent) or {}
            if not isinstance(child, Mapping):
                raise ConfigError(f"{key}: {parent} is already set to {child!r}")
            branch[parent] = dict(child)
            branch = branch[parent]
        branch[leaf] = value
    return parse_section(Config, tree)
