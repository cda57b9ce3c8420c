"""A replica's GPU. With no GPU here, the faults are those of this machine's own torch."""

import json
import os

import pytest
import torch

from ray_omni.cluster import devices
from ray_omni.common.errors import ConfigError
from ray_omni.pipeline.settings import Pool


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020).", "older than CUDA 13.0"),
        ("Found no NVIDIA driver on your system.", "started without GPUs. torch says: Found no"),
    ],
)
def test_a_stage_that_cannot_use_its_gpu_fails_and_says_why(no_gpu, monkeypatch, tmp_path, said, cause):
    def init():
        raise RuntimeError(said)

    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(ConfigError, match=f"^stages.talker.gpus: it was given a GPU and cannot use it.*{cause}"):
        devices.choose_device(Pool(gpus=0.5), "stages.talker")
    assert devices.choose_device(Pool(gpus=0, resources={"near": 1}), "") == "cpu"
    monkeypatch.setattr(devices, "_GKE_LIBRARIES", str(tmp_path))
    assert ("LD_LIBRARY_PATH" in devices.gpu_fault()) == ("too old" not in said)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built for CPUs" in devices.gpu_fault()


@pytest.mark.parametrize(("capability", "is_refused"), [((7, 0), True), ((7, 5), False), ((12, 1), False)])
def test_a_card_that_is_older_than_torch_is_named(monkeypatch, capability, is_refused):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100", "sm_75", "sm_90a", "compute_120"])
    assert devices.gpu_fault() == ("The card is sm70, and this torch starts at sm75." if is_refused else None)


def test_each_replica_on_a_mixed_node_takes_cards_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_claims", [])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv(devices.CARDS_VARIABLE, json.dumps({"mixed": [["2", "3"], ["0", "1"]]}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")

    def claim(node):
        devices.claim_cards(node, "my/app-thinker")
        return os.environ["CUDA_VISIBLE_DEVICES"]

    assert [claim("other"), claim("mixed"), claim("mixed")] == ["5", "2,3", "0,1"]
    with pytest.raises(ConfigError, match="planned at the start"):
        claim("mixed")
    devices._claims[0].release()
    assert claim("mixed") == "2,3"


@pytest.mark.parametrize(("capabilities", "expected"), [([(7, 5)], False), ([(9, 0), (7, 0)], False), ([(8, 0)], True)])
def test_bfloat16_starts_at_sm80(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    assert devices.has_bfloat16() == expected
