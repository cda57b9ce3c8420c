"""The bytes behind base64, a data URL or an HTTP URL."""

import asyncio
import base64
import functools
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from urllib.parse import unquote_to_bytes

import httpx

from ray_omni.common.errors import BadRequest
from ray_omni.media.limits import Limits

Resolver = Callable[[str], Awaitable[list[str]]]

_MAX_REDIRECTS = 5
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Azure's host agent, which has a public number but is local to each machine.
_AZURE_HOST = ipaddress.ip_address("168.63.129.16")
_tls = functools.cache(lambda: httpx.create_ssl_context())


def is_remote(source: str) -> bool:
    return source[:100].lstrip().lower().startswith(("http://", "https://"))


def read_inline(source: str) -> bytes:
    """A data URL, or base64 in either alphabet, with or without line breaks and padding."""
    data = source.strip().encode()
    if data[:5].lower() == b"data:":
        # A browser's label can hold a comma: video/webm;codecs=vp8,opus;base64,
        if (start := data[:256].lower().find(b"base64,")) < 0:
            return unquote_to_bytes(data.partition(b",")[2])
        data = unquote_to_bytes(data[start + len(b"base64,") :])
    data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise BadRequest("Expected base64, a data URL or an http(s) URL. Local files are not read.") from None


async def _resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


async def fetch(
    url: str, limits: Limits, resolve: Resolver = _resolve, transport: httpx.AsyncBaseTransport | None = None
) -> bytes:
    # A bare transport follows no redirects, reads no proxy settings and logs no URLs.
    transport = transport or httpx.AsyncHTTPTransport(_tls(), limits=httpx.Limits(max_keepalive_connections=0))
    try:
        async with asyncio.timeout(limits.fetch_timeout_s), transport:
            target = httpx.URL(url.strip())
            for _ in range(_MAX_REDIRECTS + 1):
                async with aclosing(await _get(target, limits, resolve, transport)) as response:
                    if not response.has_redirect_location:
                        return await _read(response, limits)
                    target = target.join(response.headers["location"])
    except TimeoutError:
        raise BadRequest(f"The URL took over {limits.fetch_timeout_s:g} s (limits.fetch_timeout_s).") from None
    except (httpx.InvalidURL, ValueError):
        raise BadRequest("The URL is malformed.") from None
    except (httpx.HTTPError, OSError):
        raise BadRequest("The URL could not be fetched: its host is unknown or did not answer.") from None
    raise BadRequest(f"The URL redirects more than {_MAX_REDIRECTS} times.")


async def _get(
    url: httpx.URL, limits: Limits, resolve: Resolver, transport: httpx.AsyncBaseTransport
) -> httpx.Response:
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
        raise BadRequest("Only http and https URLs with a valid host and port are fetched.")
    host = url.raw_host.decode()
    addresses = await resolve(host)
    if not limits.allow_private_urls and not all(map(is_public, addresses)):
        raise BadRequest("The URL leads to a private or local address (limits.allow_private_urls).")
    headers = {"Host": url.netloc.decode(), "User-Agent": "ray-omni", "Accept-Encoding": "identity"}
    for address in addresses:
        # Connect to the address that was checked: a second look-up could give another.
        request = httpx.Request(
            "GET",
            url.copy_with(host=address),
            headers=headers,
            extensions={"sni_hostname": host, "timeout": {"connect": limits.fetch_timeout_s / 2}},
        )
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await transport.handle_async_request(request)
    raise ConnectionError


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.is_site_local:
            return False
        translated = ipaddress.IPv4Address(int(address) % 2**32) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved or address == _AZURE_HOST)


async def _read(response: httpx.Response, limits: Limits) -> bytes:
    if response.status_code != 200:
        raise BadRequest(f"The URL answered with status {response.status_code}.")
    too_large = BadRequest("The request's URLs hold too many bytes (limits.max_fetch_bytes).")
    if int(response.headers.get("content-length", 0)) > limits.max_fetch_bytes:
        raise too_large
    data = bytearray()
    async for piece in response.aiter_raw():  # Raw, so that a compressed answer is never expanded.
        data += piece
        if len(data) > limits.max_fetch_bytes:
            raise too_large
    return bytes(data)
