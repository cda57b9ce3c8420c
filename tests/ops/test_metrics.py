"""Ray's Prometheus export, scraped after known requests."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.serve.context import _get_global_client

from ray_omni import AudioDelta, BadRequest, Message
from ray_omni.cluster.launcher import APP_NAME
from ray_omni.engines.torch.blocks import BLOCK_SIZE
from tests.ops.helm import CHART, ROOT
from tests.support.cluster import wait_until
from tests.support.hanging import HANGING
from tests.support.samples import clip, greedy
from tests.support.wire import chat_body

pytestmark = [pytest.mark.slow, pytest.mark.extended]

KV_TOKENS = 1024


class Exporter:
    """Reads the series of the replicas that were running when it was made: Ray also exports those of earlier ones."""

    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/metrics"
        deployments = _get_global_client().get_serve_details()["applications"][APP_NAME]["deployments"]
        self._workers = {replica["worker_id"] for own in deployments.values() for replica in own["replicas"]}
        self.samples = []

    def scrape(self):
        page = httpx.get(self._url, headers=get_auth_headers_if_auth_enabled({}), timeout=60).raise_for_status()
        lines = [line for line in page.text.splitlines() if "ray_omni_" in line]
        samples = [s for family in text_string_to_metric_families("\n".join(lines)) for s in family.samples]
        self.samples = [sample for sample in samples if sample.labels["WorkerId"] in self._workers]

    def value(self, name, **labels):
        found = [s.value for s in self.samples if s.name == f"ray_omni_{name}" and labels.items() <= s.labels.items()]
        return sum(found) if found else None

    def expect(self, expected):
        """Ray exports every ten seconds. A key is a name, then any labels as in `stage=talker`."""

        for _ in range(45):
            time.sleep(1)
            self.scrape()
            found = {key: self.value(key.split()[0], **dict(re.findall(r"(\w+)=(\S+)", key))) for key in expected}
            if not (wrong := {key: (found[key], want) for key, want in expected.items() if found[key] != approx(want)}):
                return
        pytest.fail(f"(found, expected): {wrong}")


def spoken(prompt, tokens, frames):
    request = greedy(prompt, tokens, frames, ignore_eos=True)
    return replace(request, talker=replace(request.talker, ignore_eos=True))


def test_metrics_count_known_requests(deploy, cluster, qwen3):
    service = deploy(qwen3, stages={"thinker": {"kv_cache_tokens": KV_TOKENS}}, **HANGING)
    exporter = Exporter(cluster.metrics_port)

    # One at a time, with a clip long enough to go through the object store.
    heard = [Message("user", [clip(8), "What is this?"])]
    replies = [service.client.generate(request) for request in (spoken(heard, 6, 30), spoken("text", 9, 12))]
    written = service.http.post("/v1/chat/completions", json=chat_body(spoken("text", 5, 0)) | {"return_timings": True})
    with pytest.raises(BadRequest):
        service.client.generate(greedy(voice="nobody"))
    timings = [reply.timings for reply in replies]
    assert list(written.json()["timings"]["stages"]) == ["thinker"]
    assert timings[0]["stages"]["vocoder"]["transfer_bytes"] == replies[0].audio.samples.nbytes
    wait_until(service.is_idle)
    status, (thinker,) = service.status(), service.replicas("thinker")
    assert status["ingress"]["link"]["stored_bytes"] and thinker["cached_tokens"]
    prompts = sum(reply.prompt_tokens for reply in replies) + written.json()["usage"]["prompt_tokens"]
    firsts = [t["first_text_s"] for t in (*timings, written.json()["timings"])]
    exporter.expect(
        {
            "requests_total": 4,
            "requests_total outcome=length": 3,
            "requests_total outcome=invalid_request": 1,
            "requests_total outcome=overloaded": 0,
            "first_text_seconds_count": 3,
            "first_text_seconds_bucket le=0.1": sum(first <= 0.1 for first in firsts),
            "first_audio_seconds_count": 2,
            "first_audio_seconds_bucket le=0.5": sum(t["first_audio_s"] <= 0.5 for t in timings),
            "request_seconds_count": 3,
            "real_time_factor_count": 2,
            "real_time_factor_bucket le=0.5": sum(t["total_s"] / t["audio_s"] <= 0.5 for t in timings),
            "audio_seconds_total": sum(reply.audio.seconds for reply in replies),
            "playback_gaps_total": sum(t["playback_gaps"] for t in timings),
            "playback_gap_seconds_total": sum(t["playback_gap_s"] for t in timings),
            "stage_answer_tokens_total stage=thinker": 6 + 9 + 5,
            "stage_frames_total stage=talker": 30 + 12,
            "stage_cached_tokens_total stage=thinker": thinker["cached_tokens"],
            # An answer's last token is never fed back.
            "stage_computed_tokens_total stage=thinker": prompts - thinker["cached_tokens"] + 5 + 8 + 4,
            "stage_steps_total stage=thinker": thinker["steps"],
            "stage_stepped_requests_total stage=thinker": thinker["steps"],
            "stage_busy_seconds_total stage=thinker": thinker["busy_s"],
            "stage_preemptions_total": 0,
            "stage_kv_blocks stage=thinker": KV_TOKENS / BLOCK_SIZE,
            "stage_kv_blocks_used": 0,
            "stage_queue": 0,
            "connector_stored_bytes_total stage=ingress": status["ingress"]["link"]["stored_bytes"],
            "connector_inline_bytes_total stage=thinker": thinker["link"]["inline_bytes"],
            "connector_messages_total stage=thinker": thinker["link"]["messages"],
            "connector_send_seconds_total stage=thinker": thinker["link"]["send_s"],
            "connector_receive_seconds_total stage=thinker": thinker["link"]["receive_s"],
        }
    )

    # Together these outgrow the cache.
    crowd = [spoken(f"Question {n}: " + "why? " * n, 400, 0) for n in range(6)]
    with ThreadPoolExecutor(len(crowd)) as pool:
        list(pool.map(service.client.generate, crowd))
    (thinker,) = service.replicas("thinker")
    assert thinker["preemptions"] and thinker["stepped_requests"] > thinker["steps"]

    # A request that is held up, then loses its vocoder, and is then given up.
    stream = service.client.stream(spoken("text", 20, 20_000))
    next(event for event in stream if isinstance(event, AudioDelta))
    os.kill(vocoder := service.busy_pid("vocoder"), signal.SIGSTOP)
    try:
        exporter.expect({"in_flight": 1, "stage_in_flight stage=talker": 1, "stage_in_flight stage=thinker": 0})
        assert 0 < exporter.value("stage_kv_blocks_used", stage="talker") < exporter.value("stage_kv_blocks")
    finally:
        service.kill(vocoder)
    wait_until(lambda: service.status()["ingress"]["failovers"])
    stream.close()
    exporter.expect(
        {
            "failovers_total": 1,
            "failovers_total stage=vocoder": 1,
            "requests_total outcome=cancelled": 1,
            "first_audio_seconds_count": 3,
            "real_time_factor_count": 2,
            "in_flight": 0,
            "stage_preemptions_total stage=thinker": thinker["preemptions"],
            "stage_stepped_requests_total stage=thinker": service.total("thinker", "stepped_requests"),
        }
    )

    exported = {sample.name for sample in exporter.samples}
    queried = set(re.findall(r"ray_omni_\w+", (CHART / "dashboard.json").read_text()))
    # Every query has a series, and every metric a panel and a line in the manual.
    assert queried == {name for name in exported if not name.endswith(("_count", "_sum"))}
    manual = (ROOT / "docs" / "operating.md").read_text()
    assert not [name for name in queried if f"`{name.removeprefix('ray_omni_').removesuffix('_bucket')}`" not in manual]
