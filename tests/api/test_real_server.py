"""Access, request ids and the log of a real `ray-omni serve`."""

import json
import re

import httpx
import pytest
from websockets import InvalidStatus
from websockets.sync.client import connect

from tests.api.harness import b64, refusal
from tests.support.cluster import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def server(launcher):
    return launcher.running()


def get(server, headers, path="/v1/models"):
    return httpx.get(server.url + path, headers=headers, timeout=60, verify=False)  # Loading roots is slow.


def realtime(server, headers=None):
    url = server.url.replace("http", "ws") + "/v1/realtime?intent=transcription"
    return connect(url, additional_headers=headers, open_timeout=60)


@pytest.mark.parametrize(
    ("headers", "cure"),
    [
        ({"Origin": "https://other.test"}, "allowed_origins"),
        ({"Origin": "null"}, "localhost"),
        ({"X-Forwarded-For": "192.0.2.7"}, "allow_anonymous"),
        ({"X-Forwarded-For": "127.0.0.1"}, "allow_anonymous"),
    ],
)
def test_a_stranger_is_refused_over_http_and_websockets(server, headers, cure):
    assert cure in refusal(get(server, headers), 403)["message"]
    with pytest.raises(InvalidStatus, match="403") as refused:
        realtime(server, headers)
    assert cure in json.loads(refused.value.response.body)["error"]["message"]
    assert get(server, headers, "/health").status_code == 200


def test_a_rebound_name_is_refused_and_a_local_page_is_served(server):
    assert refusal(get(server, {"Host": "rebound.test"}), 403)["param"] == "Host"
    page = {"Origin": "http://localhost:5173"}
    assert get(server, page).headers["access-control-allow-origin"] == page["Origin"]
    with realtime(server, page) as socket:
        assert "session.created" in socket.recv(60)


@pytest.mark.parametrize("given", [b"caf\xe9", "a\u2028b".encode(), b"a\tb", b"x" * 129])
def test_an_invalid_request_id_gets_a_400_and_is_not_sent_back(server, given):
    response = get(server, {b"X-Request-Id": given})
    assert refusal(response)["param"] == "X-Request-Id"
    assert re.fullmatch(r"[0-9a-f-]{32,}", response.headers["x-request-id"])


def test_a_valid_request_id_is_sent_back_and_an_empty_one_is_replaced(server):
    assert get(server, {"X-Request-Id": "mine 1"}).headers["x-request-id"] == "mine 1"
    assert get(server, {"X-Request-Id": ""}).headers["x-request-id"]


def test_a_caller_cannot_forge_a_line_of_the_log(server):
    forged = "2031-01-01 00:00:00,000 ERROR forged"
    refusal(get(server, {}, f"/%0A{forged}"), 404)
    content = [{"type": "input_audio", "audio": b64(bytes(9_600))}]
    item = {"id": f"a\n{forged}\r{forged}\x1b[2J", "type": "message", "role": "user", "content": content}
    with realtime(server) as socket:
        socket.send(json.dumps({"type": "conversation.item.create", "item": item}))
        wait_until(lambda: "forged" in server.log.read_text(), 60)
    log = server.log.read_text()
    assert not [line for line in log.splitlines() if line.startswith(forged)]
    assert "\x1b[2J" not in log
