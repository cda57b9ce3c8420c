"""The keys of `stages.thinker` for a remote thinker. docs/remote-thinker.md explains each."""

import os
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, field_validator

from ray_omni.common.errors import ConfigError
from ray_omni.common.section import Section


class RemoteSettings(Section):
    base_url: str
    #: The environment variable that holds the key. The key itself is never a setting, since settings are shown.
    api_key_env: str = "RAY_OMNI_THINKER_API_KEY"
    #: How long the endpoint may send nothing.
    timeout_s: PositiveFloat = 60
    retries: Annotated[int, Field(ge=0, le=10)] = 2
    #: Whether a realtime session starts its answer at a pause, before the turn is sure to be over.
    drafts: bool = False
    #: More fields for the body of each request.
    extra_body: dict[str, Any] = Field(default_factory=dict)

    @field_validator("base_url")
    @classmethod
    def _is_plain_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("expected a URL such as https://llm.example.com/v1")
        if "@" in parts.netloc or parts.query:
            raise ValueError("it may hold no password or query. Put the key in the variable that api_key_env names")
        return url.rstrip("/").removesuffix("/chat/completions")

    def read_key(self) -> str | None:
        """The key, from this process's environment. An endpoint of one's own may need none."""
        key = os.environ.get(self.api_key_env, "").strip()
        # The name is left out of these messages, in case someone has put the key itself there.
        if not key and "api_key_env" in self.model_fields_set:
            raise ConfigError("stages.thinker.api_key_env: no environment variable has this name, or it is empty")
        if not (key.isascii() and key.isprintable()):
            raise ConfigError("stages.thinker.api_key_env: the key has characters that cannot be sent in a header")
        return key or None
