"""Client secrets and resume tokens. Each is random, and names a `CallState` in the store that all ingresses share."""

import hashlib
import json
import secrets
import time
from typing import Any

from starlette.requests import HTTPConnection

from ray_omni.api.abilities import check_model
from ray_omni.api.access import SECRET_PREFIX, configured_key
from ray_omni.api.errors import Unauthorized
from ray_omni.api.realtime.backup import Backup
from ray_omni.api.realtime.saved import MAX_SAVED_BYTES, CallState
from ray_omni.api.realtime.schema import SecretBody
from ray_omni.api.realtime.settings import checked_settings, default_settings
from ray_omni.common.errors import BadRequest, NotFound, TooLarge
from ray_omni.pipeline.control.call_store import CallStore
from ray_omni.pipeline.control.model_info import ModelInfo

#: The bytes of a secret or a token, which are shown as hex. A WebSocket's subprotocol allows few other characters.
_RANDOM_BYTES = 24


class Credentials:
    def __init__(self, store: CallStore, info: ModelInfo, resume_timeout_s: float) -> None:
        self._store = store
        self._info = info
        self._resume_timeout_s = resume_timeout_s
        self._api_key = configured_key()

    async def make_secret(self, body: SecretBody) -> dict[str, Any]:
        """The reply of /v1/realtime/client_secrets."""
        info = self._info
        settings = checked_settings(default_settings(info).changed_by(body.session), "session", info)
        state = CallState(settings.model_dump(), fixed=body.session)
        text = state.to_json()
        if text is None:
            raise TooLarge(f"session: the settings are over {MAX_SAVED_BYTES // 2:,} bytes.", "session")
        secret = SECRET_PREFIX + secrets.token_hex(_RANDOM_BYTES)
        seconds = body.expires_after.seconds
        await self._store.put(self._key(secret), text, seconds)
        session = settings.wire() | {"id": state.session_id, "model": info.name}
        return {"value": secret, "expires_at": int(time.time()) + seconds, "session": session}

    async def open_call(self, client: HTTPConnection) -> tuple[CallState, Backup | None]:
        """Check a caller's secret and token, and give what its call starts from."""
        query = client.query_params
        secret = client.state.client_secret
        owner = secrets.token_hex(_RANDOM_BYTES)
        token = query.get("resume")
        if token is None:
            state = await self._new_state(secret, query.get("intent"))
            check_model(query.get("model"), self._info)
            if not _is_true(query.get("resumable", "false")):
                return state, None
            token = secrets.token_hex(_RANDOM_BYTES)
        else:
            state = await self._saved_state(secret, token, owner)
        return state, Backup(self._store, token, self._key(secret, token), owner, self._resume_timeout_s)

    async def _new_state(self, secret: str, intent: str | None) -> CallState:
        if not secret:
            return CallState(default_settings(self._info, intent).model_dump())
        text = await self._store.claim(self._key(secret))
        if text is None:
            raise Unauthorized("The client secret has expired, or is not one of this server's.")
        terms = CallState.from_json(text)
        # A secret may open several calls, and each has ids of its own.
        return CallState(terms.settings, terms.fixed)

    async def _saved_state(self, secret: str, token: str, owner: str) -> CallState:
        """The key has the secret in it. So a call resumes only with the secret that opened it, expired or not."""
        text = await self._store.claim(self._key(secret, token), owner)
        if text is None:
            kind = Unauthorized if secret else NotFound
            raise kind("No call has this token. It has ended, or was left for too long. Start a new one.", "resume")
        return CallState.from_json(text)

    def _key(self, *credentials: str) -> str:
        """The store holds no credential itself, and a new API key voids all that the old one made."""
        return hashlib.sha256(json.dumps([self._api_key, *credentials]).encode()).hexdigest()


def _is_true(value: str) -> bool:
    if value.lower() not in ("true", "1", "false", "0"):
        raise BadRequest("resumable must be true or false.", "resumable")
    return value.lower() in ("true", "1")
