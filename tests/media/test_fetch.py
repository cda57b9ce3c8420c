"""No test here opens a socket: both the resolver and the transport are fakes."""

import asyncio
import base64
import gzip
from urllib.parse import quote

import httpx
import pytest

from ray_omni.common.errors import BadRequest
from ray_omni.media.fetch import fetch, read_inline
from ray_omni.media.limits import Limits

DATA = bytes(range(256))
PLAIN = base64.b64encode(DATA).decode()
PUBLIC = "93.184.215.14"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.rstrip("="),
        base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(DATA).decode(),
        f"data:audio/webm;codecs=opus;base64,{PLAIN}",
        f"data:video/webm;codecs=vp8,opus;base64,{PLAIN}",
        f" DATA:;BASE64,{quote(PLAIN, safe='')}\n",
        f"data:image/png,{quote(DATA)}",
    ],
    ids=["plain", "unpadded", "lines", "url-safe", "data-url", "browser-video", "quoted", "no-base64"],
)
def test_inline_data_in_any_spelling(text):
    assert read_inline(text) == DATA


@pytest.mark.parametrize("text", ["file:///tmp/a.wav", "/tmp/a.wav", "ftp://files.test/a", "é", "A"])
def test_anything_else_is_refused(text):
    with pytest.raises(BadRequest, match="Expected base64"):
        read_inline(text)


class FakeWeb:
    def __init__(self, *answers, **hosts):
        self.answers, self.hosts, self.requests = list(answers), hosts, []

    async def resolve(self, host):
        return self.hosts.get(host.removesuffix(".test"), [PUBLIC])

    def answer(self, request):
        self.requests.append(request)
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def fetch(self, url, **limits):
        return await fetch(url, Limits(**limits), self.resolve, httpx.MockTransport(self.answer))


def body(*pieces, pause=0, **headers):
    async def stream():
        for piece in pieces:
            await asyncio.sleep(pause)
            yield piece

    return httpx.Response(200, content=stream(), headers={k.replace("_", "-"): v for k, v in headers.items()})


def redirect(location):
    return httpx.Response(302, headers={"location": location})


async def test_it_connects_to_the_address_that_it_checked():
    web = FakeWeb(redirect("/b?c=1"), body(b"so", b"und"))
    assert await web.fetch("https://media.test:8443/a") == b"sound"
    request = web.requests[-1]
    assert str(request.url) == f"https://{PUBLIC}:8443/b?c=1"
    assert (request.headers["host"], request.extensions["sni_hostname"]) == ("media.test:8443", "media.test")


async def test_it_tries_the_next_address():
    web = FakeWeb(httpx.ConnectError("no route"), body(b"sound"), media=["2606:2800:21f::1", PUBLIC])
    assert await web.fetch("http://media.test/") == b"sound"


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.7.7", "100.64.0.1"),
        *("224.0.0.1", "::1", "::", "fe80::1", "fd00::1", "fec0::1"),
        *("::ffff:127.0.0.1", "::127.0.0.1", "64:ff9b::10.0.0.1", "2002:7f00:1::"),
    ],
)
async def test_private_addresses_are_refused_after_redirects_too(address):
    web = FakeWeb(redirect("http://inner.test/"), body(b"secret"), inner=[PUBLIC, address])
    for url in ("http://inner.test/", "http://outer.test/"):
        with pytest.raises(BadRequest, match="private or local"):
            await web.fetch(url)
    assert [request.headers["host"] for request in web.requests] == ["outer.test"]
    assert await web.fetch("http://inner.test/", allow_private_urls=True) == b"secret"


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        (lambda: [redirect("file:///tmp/a.wav")], "Only http"),
        (lambda: [redirect("http://media.test:99999/")], "valid host and port"),
        (lambda: [redirect("http://media.test:port/")], "malformed"),
        (lambda: [redirect("/again")] * 6, "redirects more than"),
        (lambda: [httpx.Response(404)], "status 404"),
        (lambda: [httpx.ConnectError("refused")], "could not be fetched"),
        (lambda: [body(content_length="1001")], "max_fetch_bytes"),
        (lambda: [body(*[bytes(600)] * 2)], "max_fetch_bytes"),
        (lambda: [body(*[b"x"] * 100, pause=0.02)], "fetch_timeout_s"),
    ],
)
async def test_a_failed_fetch_names_its_cause(answers, cause):
    with pytest.raises(BadRequest, match=cause):
        await FakeWeb(*answers()).fetch("http://media.test/", max_fetch_bytes=1000, fetch_timeout_s=0.3)


async def test_a_compressed_answer_is_not_expanded():
    packed = gzip.compress(bytes(10**6))
    assert await FakeWeb(body(packed, content_encoding="gzip")).fetch("http://media.test/") == packed
