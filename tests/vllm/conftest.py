"""vLLM takes 15 seconds to start, so this folder's tests share four engines, which start side by side."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from ray_omni.models.registry import open_family
from ray_omni.pipeline.settings import Settings
from tests.support.forks import forking
from tests.support.groups import shared_by
from tests.support.startup import fork_server
from tests.support.vllm_cpu_engines import start


class Model:
    """A checkpoint on the torch engine, on vLLM, and on a differently set up vLLM for the rest of a split."""

    def __init__(self, path, threads, **other_keys):
        self.path = str(path)
        self.family = open_family(Settings(model=self.path))
        thinker = self.family.thinker
        shared = {"samples": thinker.media_samples(), "prefill": {}}
        self.starts = [threads.submit(start, path, thinker.capture_layer, **shared, **own) for own in ({}, other_keys)]
        self.torch = self.family.build_stage("thinker", torch.device("cpu")).engine

    @property
    def vllm(self):
        return self.starts[0].result()

    @property
    def other(self):
        return self.starts[1].result()


@pytest.fixture(scope="session")
def forks():
    """The environment variables under which vLLM's processes start as forks."""
    return shared_by["vllm"].enter_context(forking(fork_server.VLLM))


@pytest.fixture
def forked(forks):
    with mock.patch.dict(os.environ, forks):
        yield


@pytest.fixture(scope="session")
def models(qwen3, qwen25, forks):
    with mock.patch.dict(os.environ, forks), ThreadPoolExecutor(4) as threads:
        made = {"qwen3": Model(qwen3, threads, gpus=2), "qwen25": Model(qwen25, threads, prefix_caching=False)}
    for model in made.values():
        for started in model.starts:
            if not started.exception():
                shared_by["vllm"].callback(started.result().close)
    return made


@pytest.fixture(params=["qwen3", "qwen25"])
def model(models, request):
    return models[request.param]
