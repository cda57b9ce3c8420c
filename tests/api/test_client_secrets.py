"""A client secret opens a call with its settings, from an allowed origin, until it expires, and nothing else."""

import time
from types import SimpleNamespace

import pytest

from ray_omni.pipeline.control import call_store
from ray_omni.pipeline.control.call_store import MemoryCallStore
from tests.api.harness import Scripted, refusal, serving
from tests.api.raw_call import handshake_refusal, raw_call

SITE = "https://app.test"
ROUTE = "/v1/realtime/client_secrets"


@pytest.fixture
def store():
    return MemoryCallStore()


@pytest.fixture
async def api(service, store, monkeypatch):
    monkeypatch.setenv("RAY_OMNI_API_KEY", "sesame")
    async with serving(service, key="sesame", call_store=store, allowed_origins=[SITE]) as api:
        yield api


async def make_secret(api, **body):
    reply = await api.http.post(ROUTE, json=body, headers={"Authorization": "Bearer sesame"})
    return reply.raise_for_status().json()["value"]


async def test_the_sdk_makes_one_that_any_ingress_takes_and_whose_settings_hold(api, store):
    session = {"type": "realtime", "instructions": "Be brief.", "audio": {"output": {"voice": "Nova"}}}
    lifetime = {"anchor": "created_at", "seconds": 30}
    reply = await api.sdk.realtime.client_secrets.create(session=session, expires_after=lifetime)
    assert reply.value.startswith("ek_") and reply.expires_at == pytest.approx(time.time() + 30, abs=10)
    assert reply.session.instructions == "Be brief."

    other = Scripted()
    async with (
        serving(other, call_store=store, allowed_origins=[SITE]) as second,
        raw_call(second.url, key=reply.value, origin=SITE) as call,
    ):
        shown = await call.update(instructions="Be rude.", audio={"output": {"voice": "Ethan", "speed": 2}})
        assert (shown["instructions"], shown["audio"]["output"]["speed"]) == ("Be brief.", 2)
        await call.type("Hi")
        await call.answer(instructions="Be rude.", audio={"output": {"voice": "Ethan"}})
    assert (other.requests[-1].messages[0].content, other.requests[-1].voice) == ("Be brief.", "Nova")
    assert reply.value not in repr(dict(store._texts))


async def test_it_opens_no_other_route(api):
    headers = {"Authorization": f"Bearer {await make_secret(api)}"}
    for path in ROUTE, "/v1/chat/completions", "/v1/audio/speech", "/v1/realtime/calls/":
        assert "only a realtime call" in refusal(await api.http.post(path, json={}, headers=headers), 401)["message"]
    refusal(await api.http.get("/v1/status", headers=headers), 401)
    refusal(await api.http.post(ROUTE, json={}), 401)


async def test_an_altered_foreign_or_expired_one_is_refused(api, service, store, monkeypatch):
    secret = await make_secret(api)
    altered = secret[:-1] + ("0" if secret[-1] != "0" else "1")
    async with serving(Scripted()) as elsewhere:
        foreign = await make_secret(elsewhere)
    monkeypatch.setattr(call_store, "time", SimpleNamespace(monotonic=lambda: time.monotonic() - 10.01))
    expired = await make_secret(api, expires_after={"seconds": 10})
    for bad in altered, foreign, expired, "ek_":
        status, error = await handshake_refusal(api.url, key=bad, origin=SITE)
        assert (status, error["code"]) == (401, "invalid_api_key")
        refusal(await api.http.post("/v1/realtime/calls", headers={"Authorization": f"Bearer {bad}"}), 401)
    assert not service.admission.calls

    monkeypatch.setenv("RAY_OMNI_API_KEY", "a new key")
    async with serving(Scripted(), call_store=store) as rotated:
        assert (await handshake_refusal(rotated.url, key=secret))[0] == 401


async def test_it_works_from_an_allowed_origin_or_from_no_page_at_all(api):
    secret = await make_secret(api)
    status, error = await handshake_refusal(api.url, key=secret, origin="https://other.test")
    assert status == 403 and "allowed_origins" in error["message"]
    async with raw_call(api.url, key=secret) as app, raw_call(api.url, key=secret, origin=SITE) as page:
        assert app.created["session"]["id"] != page.created["session"]["id"]


async def test_a_call_resumes_only_with_its_own_secret_even_once_that_has_expired(api, store):
    secret = await make_secret(api, session={"instructions": "Be brief."})
    (secret_key,) = store._texts
    async with raw_call(api.url, "resumable=true", key=secret) as call:
        call.drop()
    del store._texts[secret_key]
    query = f"resume={call.created['resume']['token']}"
    for wrong in None, await make_secret(api):
        assert (await handshake_refusal(api.url, query, key=wrong))[0] == 401
    async with raw_call(api.url, query, key=secret) as again:
        assert (await again.update(instructions="Be rude."))["instructions"] == "Be brief."


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"expires_after": {"seconds": 9}}, "expires_after.seconds"),
        ({"session": {"audio": {"output": {"voice": "Nobody"}}}}, "session.audio.output.voice"),
        ({"session": {"modalities": ["text"]}}, "session.modalities"),
    ],
)
async def test_bad_terms_are_refused_when_it_is_made(api, body, param):
    assert refusal(await api.http.post(ROUTE, json=body, headers={"Authorization": "Bearer sesame"}))["param"] == param


async def test_a_made_up_one_takes_none_of_the_budget_for_uploads(api):
    reply = await api.http.post("/v1/realtime/calls", content=bytes(100_000), headers={"Authorization": "Bearer ek_1"})
    assert "client secret" in refusal(reply, 413)["message"]
