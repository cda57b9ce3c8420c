"""Who is served when there is no API key. Callers on other machines are simulated by the ASGI scope's peer."""

import re
from pathlib import Path

import httpx
import pytest
import websockets
import yaml
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from ray_omni.api import create_app
from ray_omni.api.access import is_loopback
from ray_omni.cli.announce import own_url, warn_of_refusals
from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from tests.api.harness import Scripted, refusal

ROOT = Path(__file__).parents[2]
REMOTE = "192.0.2.7"
SITE = "https://app.test"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}


def app_with(**config):
    return create_app(Scripted(), parse_config({"model": "scripted", "turn_model": None, **config}))


@pytest.fixture(scope="module")
def default():
    return app_with()


@pytest.fixture(scope="module")
def anonymous():
    return app_with(allow_anonymous=True)


async def call(app, headers=(), *, peer="127.0.0.1", method="GET", path="/v1/models"):
    transport = httpx.ASGITransport(app, client=peer and (peer, 50_000))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000") as client:
        return await client.request(method, path, headers=headers)


def denial(response):
    error = refusal(response, 403)
    assert error["code"] == "access_denied"
    return error["message"]


@pytest.mark.parametrize("peer", ["127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1"])
async def test_this_machine_is_served(default, peer):
    assert (await call(default, peer=peer)).status_code == 200


@pytest.mark.parametrize("peer", [REMOTE, "10.0.0.2", "2001:db8::1", f"::ffff:{REMOTE}", "fe80::1%eth0", None])
async def test_another_machine_needs_a_key_or_allow_anonymous(default, anonymous, peer):
    for path in ("/", "/v1/models", "/v1/status", "/health/x"):
        message = denial(await call(default, peer=peer, path=path))
        assert "RAY_OMNI_API_KEY" in message and "allow_anonymous" in message
    assert (await call(anonymous, peer=peer)).status_code == 200


async def test_a_probe_of_health_is_served_from_anywhere(default):
    assert (await call(default, {"Host": "10.0.0.9:8000"}, peer="10.0.0.1", path="/health")).status_code == 200


@pytest.mark.parametrize("name", ["X-Forwarded-For", "X-Real-IP", "X-Forwarded-Host", "Forwarded"])
@pytest.mark.parametrize("peer", [REMOTE, "127.0.0.1"])
async def test_a_forwarded_request_is_not_local_even_if_uvicorn_believes_its_headers(default, anonymous, name, peer):
    headers = {name: "127.0.0.1"}
    assert "allow_anonymous" in denial(await call(ProxyHeadersMiddleware(default, "*"), headers, peer=peer))
    assert (await call(ProxyHeadersMiddleware(anonymous, "*"), headers, peer=peer)).status_code == 200


@pytest.mark.parametrize(
    "host",
    ["localhost", "LocalHost:8000", "localhost.:80", "a.localhost", "127.0.0.2:1", "[::1]:80", "[::ffff:7f00:1]"],
)
async def test_loopback_has_many_names(default, host):
    response = await call(default, {"Host": host, "Origin": f"http://{host}"})
    assert response.status_code == 200
    assert response.headers["access-control-allow-origin"] == f"http://{host}"


@pytest.mark.parametrize(
    "host",
    [
        *("rebound.test:8000", "localhost.rebound.test", "127.0.0.1.rebound.test", "notlocalhost", "0.0.0.0:8000"),
        *("rebound.test@localhost", "rebound.test/.localhost", "localhost:80@rebound.test", "[::2]", "[::1", ""),
    ],
)
async def test_any_other_name_is_refused_as_a_host_and_as_an_origin(default, anonymous, host):
    assert "allow_anonymous" in denial(await call(default, {"Host": host}))
    assert (await call(anonymous, {"Host": host})).status_code == 200
    for app in (default, anonymous):
        response = await call(app, {"Origin": f"http://{host}"})
        assert "allowed_origins" in denial(response)
        assert "access-control-allow-origin" not in response.headers


async def test_a_page_with_no_origin_of_its_own_is_refused(default, anonymous):
    for app in (default, anonymous):
        assert "from a file" in denial(await call(app, {"Origin": "null"}))


async def test_an_anonymous_deployment_serves_its_own_page_and_no_other(default, anonymous):
    own = {"Host": "omni.test:8000", "Origin": "http://omni.test:8000"}
    assert (await call(anonymous, own, peer=REMOTE)).status_code == 200
    denial(await call(anonymous, own | {"Origin": "http://omni.test:9000"}, peer=REMOTE))
    host_rewritten = {"Origin": "https://omni.test", "Sec-Fetch-Site": "same-origin"}
    assert (await call(anonymous, host_rewritten)).status_code == 200
    denial(await call(default, host_rewritten))


async def test_another_sites_page_can_neither_post_nor_open_a_websocket(api, service):
    body = '{"messages": [{"role": "user", "content": "Hi"}]}'
    headers = {"Origin": SITE, "Content-Type": "text/plain"}
    denial(await api.http.post("/v1/chat/completions", content=body, headers=headers))
    assert "allowed_origins" in denial(await api.http.options("/v1/chat/completions", headers=headers | PREFLIGHT))
    for path in ("/v1/realtime", "/v1/audio/speech/stream"):
        with pytest.raises(websockets.InvalidStatus, match="403") as refused:
            await websockets.connect(api.url.replace("http", "ws") + path, origin=SITE)
        assert b"allowed_origins" in refused.value.response.body
    assert not service.requests


@pytest.mark.parametrize("listed", ["HTTPS://App.test:443/", [SITE, "http://other.test"], "*"])
async def test_an_allowed_origin_passes_its_preflight_and_reads_replies(listed):
    app = app_with(allowed_origins=listed)
    preflight = await call(app, {"Origin": SITE} | PREFLIGHT, method="OPTIONS", path="/v1/chat/completions")
    assert preflight.headers["access-control-allow-headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    for response in (preflight, await call(app, {"Origin": SITE})):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == SITE
        assert "access-control-allow-credentials" not in response.headers
    denial(await call(app, {"Origin": SITE}, peer=REMOTE))
    assert (await call(app, {"Origin": "http://app.test"})).status_code == (200 if listed == "*" else 403)


async def test_a_key_replaces_the_rule_and_nothing_lifts_a_key(monkeypatch):
    monkeypatch.setenv("RAY_OMNI_API_KEY", "sesame")
    app = app_with(allow_anonymous=True, allowed_origins=SITE)
    stranger = {"Host": "omni.test", "Origin": "http://other.test", "X-Forwarded-For": REMOTE}
    assert (await call(app, stranger | {"Authorization": "Bearer sesame"}, peer=REMOTE)).status_code == 200
    assert (await call(app, {"Origin": SITE} | PREFLIGHT, method="OPTIONS")).status_code == 200
    response = await call(app, {"Origin": SITE})
    refusal(response, 401)
    assert response.headers["access-control-allow-origin"] == SITE


@pytest.mark.parametrize("origin", ["app.test", "https://app.test/page", "https://*.app.test", "null", ""])
def test_an_origin_that_could_never_match_fails_at_start(origin):
    with pytest.raises(ConfigError, match=r"^allowed_origins\.0: "):
        parse_config({"model": "scripted", "allowed_origins": [origin]})


@pytest.mark.parametrize(
    ("host", "key", "allow_anonymous", "warns"),
    [
        ("0.0.0.0", "", False, True),
        ("0.0.0.0", "sesame", False, False),
        ("::", "", True, False),
        ("::1", "", False, False),
    ],
)
def test_the_command_says_if_its_host_is_of_no_use(monkeypatch, capsys, host, key, allow_anonymous, warns):
    monkeypatch.setenv("RAY_OMNI_API_KEY", key)
    warn_of_refusals(host, parse_config({"model": "scripted", "allow_anonymous": allow_anonymous}))
    assert ("RAY_OMNI_API_KEY" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "::1", "localhost"])
async def test_the_address_that_the_command_prints_is_served(default, host):
    assert (await call(default, path=f"{own_url(host, 8000)}/v1/models")).status_code == 200


def test_every_serve_file_and_sample_listens_on_loopback():
    """Serve listens on every interface for a file that names no host."""
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    samples = [text for text in re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL) if "applications:" in text]
    assert samples
    for text in samples + [path.read_text() for path in ROOT.glob("deployments/*.yaml")]:
        assert is_loopback(yaml.safe_load(text)["http_options"]["host"])
