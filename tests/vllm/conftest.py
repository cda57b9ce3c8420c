"""vLLM takes 15 seconds to start, so this folder's tests share four engines, which start side by side."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ray_omni.models.registry import open_family
from ray_omni.pipeline.settings import Settings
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


@pytest.fixture(scope="package")
def models(qwen3, qwen25):
    with ThreadPoolExecutor(4) as threads:
        made = {"qwen3": Model(qwen3, threads, gpus=2), "qwen25": Model(qwen25, threads, prefix_caching=False)}
        yield made
        for started in (started for model in made.values() for started in model.starts):
            if not started.exception():
                threads.submit(started.result().close)


@pytest.fixture(params=["qwen3", "qwen25"])
def model(models, request):
    return models[request.param]
