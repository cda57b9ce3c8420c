"""Configs, connectors and stored data from a release keep working. test_manual.py runs the manual's examples."""

import pkgutil

import pytest

from ray_omni.config import parse_config
from ray_omni.models.registry import open_family
from ray_omni.pipeline.connector import InlineConnector
from tests.api.harness import Scripted, serving
from tests.support.connectors import Shelved, Zipped
from tests.support.equality import assert_same
from tests.support.hearing import CPU_DEFAULT
from tests.support.rig import Rig
from tests.support.samples import seeded

PLACEMENT = {
    "replicas": {"min": 1, "max": 2, "target": 8, "upscale_delay_s": 5, "downscale_delay_s": 50},
    "cpus": 1,
    "accelerator_type": "L4",
    "resources": {"fast": 1},
}
POOL = PLACEMENT | {"gpus": 0, "threads": 2, "max_requests": 8}
GRAPHS = {"cuda_graphs": False}
ENGINE = (
    POOL | GRAPHS | {"max_batch_tokens": 64, "kv_cache_tokens": 64, "memory_fraction": 0.5, "prefix_caching": False}
)
SPLIT = ENGINE | {"prefill": ENGINE}
EVERY_MODEL = {
    "dtype": "bfloat16",
    "default_modalities": ["text", "audio"],
    "connector": "ray_omni.cluster.object_store:ObjectStoreConnector",
    "ingress": PLACEMENT,
    "flow": dict.fromkeys(
        ["max_requests", "tokens_ahead", "seconds_ahead", "stall_timeout_s", "step_timeout_s", "drain_timeout_s"], 7
    ),
    "limits": {"allow_private_urls": True}
    | dict.fromkeys(["max_body_bytes", "max_items", "max_audio_seconds", "max_video_seconds", "max_pixels"], 7)
    | dict.fromkeys(["max_video_frames", "max_video_pixels", "video_pixel_budget", "max_decoded_bytes"], 7)
    | dict.fromkeys(["fetch_timeout_s", "max_fetch_bytes"], 7),
}
STAGES = {
    "qwen3": {
        "thinker": SPLIT | {"engine": "vllm", "gpus": 2, "prefill": {"gpus": 1}, "vllm_args": {"seed": 1}},
        "talker": SPLIT | {"first_audio": True},
        "vocoder": POOL | GRAPHS,
    },
    "qwen25": {"thinker": SPLIT, "talker": SPLIT, "vocoder": POOL | GRAPHS | {"blocks_back": 3, "blocks_ahead": 2}},
    "cascade": {
        "listener": POOL | {"model": "openai/whisper-tiny"},
        "thinker": SPLIT | {"engine": "torch", "quantization": "int8"},
        "talker": POOL | {"voices": ["en_US-john-medium"]},
        "vocoder": POOL,
    },
}


@pytest.mark.parametrize("family", STAGES)
def test_every_released_config_key_is_taken(request, family):
    model = CPU_DEFAULT if family == "cascade" else str(request.getfixturevalue(family))
    config = parse_config({"model": model, "stages": STAGES[family], **EVERY_MODEL})
    open_family(config).check()
    assert issubclass(pkgutil.resolve_name(config.connector), InlineConnector)


@pytest.mark.parametrize("connector", [Zipped, Shelved])
async def test_a_custom_connector_carries_a_whole_request(qwen3, connector):
    split, request = {"thinker": {"prefill": {}}, "talker": {"prefill": {}}}, seeded("turns")
    rig = Rig(qwen3, stages=split, through=connector)
    assert_same(await rig.one(request), await Rig(qwen3).one(request))
    assert bool((await rig.status())["ingress"]["link"]["stored_bytes"]) == (connector is Shelved)


async def test_an_audio_id_from_version_1_opens_whole():
    turn = {"role": "assistant", "audio": {"id": "audio_eJzzz0tVKCk_vE3hyY7ORw0rFNLyS4v0AG5zCgA"}}
    async with serving(service := Scripted()) as api:
        (await api.chat(messages=[turn, {"role": "user", "content": "Go on."}])).raise_for_status()
    assert service.requests[0].messages[0].parts == ["One twö 三\u2028 four."]
