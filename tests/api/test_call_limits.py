"""How many calls an ingress takes, and how much they may hold."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import websockets

from ray_omni.cluster.scaling import by_requests_and_calls
from ray_omni.media import silero
from ray_omni.media.resample import at_rate
from ray_omni.media.voice_batch import VoiceBatch
from tests.api.harness import b64, eventually, serving
from tests.api.raw_call import RawCall, handshake_refusal, open_socket, raw_call
from tests.support import speech

MANUAL = {"input": {"turn_detection": None}}


async def test_a_call_past_the_limit_is_refused_in_a_way_that_its_client_can_read(service):
    async with serving(service, flow={"max_calls": 2}) as api:
        async with raw_call(api.url), raw_call(api.url):
            status, error = await handshake_refusal(api.url)
            assert (status, error["code"]) == (429, "overloaded") and "max_calls" in error["message"]
            async with open_socket(api.url, origin="http://localhost:5173") as page:
                assert (await RawCall(page).until("error"))["error"]["code"] == "overloaded"
                with pytest.raises(websockets.ConnectionClosed, match="1013"):
                    await page.recv()
            assert (await api.chat()).status_code == 200 and service.admission.calls.load == 1
        await eventually(lambda: not service.admission.calls)
        async with raw_call(api.url):
            pass


async def test_with_no_limit_in_the_config_one_is_measured(api, service):
    assert 1 < service.admission.calls.limit < 10_000


def test_the_ingress_scales_before_its_calls_reach_the_limit():
    def replicas_for(**metrics):
        config = SimpleNamespace(get_target_ongoing_requests=lambda: 16)
        context = SimpleNamespace(config=config, aggregated_metrics=metrics, total_queued_requests=0)
        return by_requests_and_calls(context)[0]

    assert replicas_for(call_load={"a": 0.5}) < 1 < replicas_for(call_load={"a": 0.8})
    assert replicas_for(requests={"a": 20, "b": 28}) == 3


async def test_all_calls_share_one_budget_which_spares_those_within_their_share(service):
    flow = {"max_calls": 10, "max_call_bytes": 2_000_000}
    async with serving(service, flow=flow) as api:
        calls = service.admission.calls
        async with api.realtime(audio=MANUAL) as first, api.realtime(audio=MANUAL) as second:
            await first.say(bytes(980_000), size=490_000)
            await eventually(lambda: calls.held_bytes == 980_000)
            await second.say(bytes(200_000), size=200_000)
            assert "max_call_bytes" in (await second.until("error")).error.message
            await second.say(bytes(48_000))
            await second.sdk.input_audio_buffer.commit()
            await second.until("conversation.item.done")
            assert (await second.answer()).status == "completed"
        await eventually(lambda: not calls)
        assert calls.held_bytes == 0


async def test_a_conversation_that_passes_the_budget_loses_its_oldest_items(service):
    async with serving(service, flow={"max_calls": 10, "max_call_bytes": 1_000_000}) as api, raw_call(api.url) as call:
        sound = [{"type": "input_audio", "audio": b64(bytes(100_000))}]
        items = [await call.add(role="user", content=sound) for _ in range(4)]
        deleted = [event["item_id"] for event in call.events if event["type"] == "conversation.item.deleted"]
        assert deleted == [item["id"] for item in items[:2]] and service.admission.calls.held_bytes == 400_000


@pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
async def test_calls_are_scored_in_one_batch_and_each_gets_its_own_scores(monkeypatch):
    clips = [at_rate(clip.audio, silero.RATE).numpy()[:16_384] for clip in speech.read_aloud()[:3]]
    expected = [silero.score_clip(clip) for clip in clips]
    runs = []
    session = silero._session("silero_vad.onnx")
    counting = SimpleNamespace(run=lambda names, inputs: runs.append(inputs) or session.run(names, inputs))
    monkeypatch.setattr(silero, "_session", lambda name: counting)
    batch = VoiceBatch()

    async def follow(clip, size):
        detector = silero.VoiceDetector()
        scores = []
        for start in range(0, len(clip), size):
            detector.add(clip[start : start + size])
            scores += await batch.score(detector)
        return scores

    found = await asyncio.gather(*map(follow, clips, (512, 640, 2000)))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert max(len(inputs["input"]) for inputs in runs) == 3


@pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
def test_a_long_faint_hiss_is_not_scored_and_the_speech_after_it_scores_as_after_a_second_of_it():
    hiss = np.tile(np.random.default_rng(0).normal(0, 1e-4, 512).astype(np.float32), 200)
    for clip in speech.cards():
        sound = np.concatenate([hiss, at_rate(clip.audio, silero.RATE).numpy()])
        detector = silero.VoiceDetector()
        detector.add(sound)
        (scores,) = map(np.array, silero.score_together([detector]))
        assert not scores[32:200].any() and scores[200:].max() > 0.9
        after_a_second = silero.score_clip(sound[512 * (200 - 32) :])[32:]
        np.testing.assert_allclose(scores[200:], after_a_second[: len(scores) - 200], atol=1e-4)
