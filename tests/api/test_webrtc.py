"""Calls over WebRTC, with aiortc as the caller. test_browser_example.py has a browser's."""

import asyncio
import json
import re
import socket

import numpy as np
import pytest

from ray_omni.api.realtime.webrtc import line, network
from ray_omni.config import WebRtcSettings
from ray_omni.media.resample import at_rate
from tests.api.harness import RATE, SPEECH, eventually, refusal, serving
from tests.media.files import pitch
from tests.support import rtc_caller, speech
from tests.support.rtc_caller import RtcCaller

ROUTE = "/v1/realtime/calls"


async def offer(api, sdp):
    return await api.http.post(ROUTE, content=sdp, headers={"Content-Type": "application/sdp"})


def with_candidates(sdp, hosts, port=9):
    lines = "".join(f"a=candidate:{n} 1 udp 2130706431 {host} {port} typ host\r\n" for n, host in enumerate(hosts))
    return re.sub(r"(a=candidate:.*\n)+", lines, sdp)


@pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
async def test_speech_interrupts_a_paced_answer_which_is_cut_at_what_was_heard(api, service):
    service.repeats = 60
    words = at_rate(speech.prompt("auth-thankyou").audio, rtc_caller.RATE).numpy()
    session = {"type": "realtime", "instructions": "Be brief.", "audio": {"output": {"format": {"type": "audio/pcmu"}}}}
    async with RtcCaller() as caller:
        reply = await api.sdk.realtime.calls.create(sdp=caller.offer, session=session)
        assert reply.response.status_code == 201 and reply.response.headers["location"].startswith(f"{ROUTE}/rtc_")
        assert set(re.findall(r"a=candidate:(?:\S+ ){4}(\S+)", reply.text)) == {"127.0.0.1"}
        assert (await caller.accept(reply.text))["session"]["instructions"] == "Be brief."
        caller.send("response.create")
        item = (await caller.until("response.done"))["response"]["output"][0]
        await eventually(lambda: sum(np.abs(frame).max() > 0.1 for frame in caller.heard) > 20)
        caller.microphone.queued = words
        await caller.until("output_audio_buffer.cleared")
        cut = await caller.until("conversation.item.truncated")
        await caller.until("input_audio_buffer.speech_stopped")
        played = [frame for frame in caller.heard[:-5] if np.abs(frame).max() > 0.1]
        await caller.until("response.done")
    assert cut["item_id"] == item["id"] and cut["audio_end_ms"] == pytest.approx(20 * len(played), abs=60)
    assert pitch(np.concatenate(played), rtc_caller.RATE) == pytest.approx(pitch(SPEECH, RATE), rel=0.02)
    kinds = [event["type"] for event in caller.events]
    assert "output_audio_buffer.started" in kinds and "response.output_audio.delta" not in kinds
    _, answer, question = service.requests[-1].messages
    assert 0 < len(answer.parts[0]) < len(item["content"][0]["transcript"]) / 2 and question.parts[0].seconds > 0.5
    await eventually(lambda: not service.admission.calls)


async def test_an_offer_makes_the_server_send_to_none_of_its_private_addresses(api):
    with socket.socket(type=socket.SOCK_DGRAM) as bystander:
        bystander.bind(("127.0.0.1", 0))
        bystander.setblocking(False)
        async with RtcCaller() as caller:
            reply = await offer(api, with_candidates(caller.offer, ["127.0.0.1"], bystander.getsockname()[1]))
            await caller.accept(reply.text)
            caller.send("response.create")
            await caller.until("output_audio_buffer.stopped")
        with pytest.raises(BlockingIOError):
            bystander.recv(1500)


async def test_only_a_server_with_ice_servers_keeps_candidates_and_only_public_ones():
    hosts = ["10.0.0.1", "169.254.1.1", "::1", "::ffff:192.168.0.1", "a.local", "example.com", "93.184.215.14"]
    async with RtcCaller() as caller:
        sdp = with_candidates(caller.offer, hosts).encode()
    behind_nat = WebRtcSettings(ice_servers=[{"url": "stun:stun.test"}])
    assert set(re.findall(r" 2130706431 (\S+)", network.screened_offer(sdp, behind_nat))) == {"93.184.215.14"}
    assert "candidate" not in network.screened_offer(sdp, WebRtcSettings())


async def test_a_caller_is_told_the_public_address_and_one_that_never_connects_loses_its_place(service, monkeypatch):
    monkeypatch.setattr(line, "_CONNECT_TIMEOUT_S", 0.5)
    async with serving(service, webrtc={"public_address": "192.0.2.7"}) as api, RtcCaller() as caller:
        answer = (await offer(api, caller.offer)).text
        assert " 192.0.2.7 " in answer and "127.0.0.1" not in answer and len(service.admission.calls) == 1
        await eventually(lambda: not service.admission.calls)


async def test_a_bad_offer_gets_a_400_and_holds_nothing(api, service):
    async with RtcCaller() as caller:
        good = caller.offer
    no_channel = good.partition("m=application")[0]
    no_password = re.sub(r"a=ice-pwd.*\n", "", good)
    for bad in "", "hello", json.dumps({"sdp": good}), b"\xff", no_channel, no_password, good.replace("opus", "odd"):
        assert refusal(await offer(api, bad))["param"] == "sdp"
    reply = await api.http.post(ROUTE, files={"sdp": (None, good), "session": (None, '{"instructions": 1}')})
    assert refusal(reply)["param"] == "session.instructions"
    await asyncio.sleep(0.05)
    assert not service.admission.calls
