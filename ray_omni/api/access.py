"""Who may use the API: whoever has the key, or with no key only this machine. docs/limits.md has the rule."""

import base64
import hmac
import ipaddress
import os
import re
from collections.abc import Collection
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_omni.api.errors import Unauthorized
from ray_omni.common.errors import Forbidden

#: A browser cannot set headers on a WebSocket, so OpenAI's clients send the key as a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."
#: A client secret starts with this. OpenAI's browser SDK refuses any other key.
SECRET_PREFIX = "ek_"
#: A reverse proxy adds one of these to a request that it passes on.
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[\w.-]+))(?::\d+)?", re.ASCII)

HOW_TO_SERVE_OTHERS = (
    "To serve other machines, start it with RAY_OMNI_API_KEY set, or with allow_anonymous: true in its config."
)


def configured_key() -> str:
    """The API key in this process's environment, or an empty string."""
    return os.environ.get("RAY_OMNI_API_KEY", "").strip()


class Access:
    """The access rule of one deployment. An empty `api_key` means that the deployment has none."""

    def __init__(self, api_key: str, allow_anonymous: bool, allowed_origins: Collection[str]) -> None:
        self._api_key = api_key.encode()
        self._allow_anonymous = allow_anonymous
        self._allowed_origins = allowed_origins

    def check(self, scope: Scope, takes_secret: bool = False) -> str:
        """Raise `Unauthorized` or `Forbidden` unless this HTTP request or WebSocket may be served.

        With `takes_secret`, a client secret may stand in for the key. It is returned, and the caller must check it.
        """
        headers = Headers(scope=scope)
        offers = _offered_keys(headers)
        if not self._api_key:
            if not self._allow_anonymous:
                _check_peer(scope, headers)
                _check_host(headers)
            self._check_origin(headers)
        elif any(hmac.compare_digest(offer.encode("latin-1"), self._api_key) for offer in offers):
            return ""

        secret = next((offer for offer in offers if offer.startswith(SECRET_PREFIX)), "")
        if secret and not takes_secret:
            raise Unauthorized("A client secret opens only a realtime call.")
        if self._api_key and not secret:
            raise Unauthorized("The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
        if self._api_key and _from_another_site(headers) and not self.allows_origin(headers["origin"]):
            origin = headers["origin"][:100]
            raise Forbidden(f"A client secret works only from allowed_origins, which lacks {origin!r}.", "Origin")
        return secret

    def allows_origin(self, origin: str) -> bool:
        """Whether a web page from `origin` may call the API, although the deployment did not serve that page."""
        if origin in self._allowed_origins or "*" in self._allowed_origins:
            return True
        return _names_loopback(origin.partition("://")[2])

    def _check_origin(self, headers: Headers) -> None:
        """A browser lets any page send a POST or open a WebSocket, and names that page's site in `Origin`."""
        origin = headers.get("origin")
        if origin is None or self.allows_origin(origin):
            return
        if self._allow_anonymous and not _from_another_site(headers):
            return  # This is the playground, under whatever name the deployment has.
        if origin == "null":
            cure = "Serve the page from localhost, and not from a file or a sandboxed frame"
        else:
            cure = "Add it to allowed_origins in the server's config"
        raise Forbidden(
            f"This server has no API key, and refuses web pages from the origin {origin[:100]!r}. "
            f"{cure}, or start the server with RAY_OMNI_API_KEY set.",
            "Origin",
        )


class CrossOrigin:
    """Middleware that lets the pages of allowed origins send any header and read the replies (CORS).

    A preflight from any other origin goes on to the gate, whose refusal names the cure.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        self._app_with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["GET", "HEAD", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
            allow_private_network=True,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        if origin is not None and self._access.allows_origin(origin):
            await self._app_with_cors(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def is_loopback(host: str) -> bool:
    """Whether an address or a name always means this machine. No name is looked up, since DNS can be made to lie."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        name = host.lower().removesuffix(".")
        return name == "localhost" or name.endswith(".localhost")
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback


def _names_loopback(host_and_port: str) -> bool:
    match = _HOST_AND_PORT.fullmatch(host_and_port)
    return match is not None and is_loopback(match["address"] or match["name"])


def _check_peer(scope: Scope, headers: Headers) -> None:
    # A local reverse proxy connects from loopback for anyone. Uvicorn may also have replaced the peer's address with
    # the one that X-Forwarded-For claims. So the address of a forwarded request proves nothing.
    for name in _FORWARDING_HEADERS:
        if name in headers:
            raise Forbidden(
                f"This server has no API key, and refuses a request that a proxy has forwarded ({name}). "
                + HOW_TO_SERVE_OTHERS
            )
    peer = scope.get("client")
    if not peer or not is_loopback(peer[0]):
        raise Forbidden(f"This server has no API key, and serves only its own machine. {HOW_TO_SERVE_OTHERS}")


def _check_host(headers: Headers) -> None:
    """A site can point its own name at 127.0.0.1, after which a browser lets its pages read the replies."""
    host = headers.get("host", "")
    if not _names_loopback(host):
        raise Forbidden(
            f"This server has no API key, and does not answer to the name {host[:100]!r}. "
            f"Call it localhost or 127.0.0.1. {HOW_TO_SERVE_OTHERS}",
            "Host",
        )


def _offered_keys(headers: Headers) -> list[str]:
    protocols = [name.strip() for name in headers.get("sec-websocket-protocol", "").split(",")]
    offers = [name.removeprefix(_KEY_PROTOCOL) for name in protocols if name.startswith(_KEY_PROTOCOL)]
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        offers.append(secret.strip())
    # A browser adds remembered Basic credentials to the requests of other sites' pages too.
    if scheme.lower() == "basic" and not _from_another_site(headers):
        with suppress(ValueError):
            offers.append(base64.b64decode(secret).partition(b":")[2].decode("latin-1"))
    return offers


def _from_another_site(headers: Headers) -> bool:
    """Whether a web page sent the request, and the deployment did not serve that page."""
    origin = headers.get("origin")
    if origin is None or origin.partition("://")[2] == headers.get("host"):
        return False
    # A reverse proxy may have rewritten `Host`. A page cannot set this header.
    return headers.get("sec-fetch-site") != "same-origin"
