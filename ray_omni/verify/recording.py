"""Runs requests through the pipeline in this process, and keeps the logits behind each choice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ray_omni.engines.settings import EngineSettings
from ray_omni.engines.torch.sampler import plan_draws
from ray_omni.engines.torch.text_engine import TorchEngine
from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels.sampling import penalise
from ray_omni.local import open_pipeline
from ray_omni.parts.family import Family
from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.settings import Settings
from ray_omni.pipeline.worker.stage import Stage
from ray_omni.stages.frames import FrameStage
from ray_omni.stages.thinker import ThinkerStage

#: Every stage shares one device here, so none may fill it with its KV cache.
_KV_CACHE_TOKENS = 2048


class Recording(NamedTuple):
    request: Request
    reply: Reply
    #: For each pool, a row of logits for each choice. vLLM and the code predictor show none.
    logits: dict[str, list[torch.Tensor]]


class PipelineRun(NamedTuple):
    recordings: list[Recording]
    #: For each pool, what failed its check at start and why.
    fallbacks: dict[str, dict[str, str]]


async def run_pipeline(family: Family, device: torch.device, requests: Sequence[Request]) -> PipelineRun:
    """The requests run one at a time, so that every row of logits belongs to the one that is running."""
    async with open_pipeline(_with_small_caches(family), str(device)) as pipeline:
        logits: dict[str, list[torch.Tensor]] = {pool: [] for pool in pipeline.workers}
        for pool, worker in pipeline.workers.items():
            _record_logits(worker.stage, logits[pool])

        recordings = []
        for request in requests:
            reply = await pipeline.generate(request)
            on_host = {pool: [row.cpu() for row in rows] for pool, rows in logits.items()}
            recordings.append(Recording(request, reply, on_host))
            for rows in logits.values():
                rows.clear()
        fallbacks = {pool: worker.report().get("fallbacks", {}) for pool, worker in pipeline.workers.items()}
        return PipelineRun(recordings, fallbacks)


def _with_small_caches(family: Family) -> Settings:
    sizes = {
        pool.id: pool.settings.kv_cache_tokens or _KV_CACHE_TOKENS
        for pool in family.pools.values()
        if isinstance(pool.settings, EngineSettings)
    }
    return family.settings.with_pool_key("kv_cache_tokens", sizes)


def _record_logits(stage: Stage, rows: list[torch.Tensor]) -> None:
    """Wrap the stage's sampler, if it has one of ours, so that it adds each step's logits to `rows`."""
    owner = stage.engine if isinstance(stage, ThinkerStage) else stage
    if not isinstance(owner, FrameStage | TorchEngine):
        return
    sampler = owner.sampler

    def record(logits: torch.Tensor, samplings: Any, histories: Any, positions: Any) -> torch.Tensor:
        # The penalties are applied, since transformers' scores have them too.
        vocabulary_size = logits.shape[1]
        history = upload(histories[0].as_row(positions[0], vocabulary_size)[None], logits.device)
        draws = plan_draws(samplings, positions, vocabulary_size, logits.device, [0])
        rows.append(penalise(logits, draws, history)[0])
        return sampler(logits, samplings, histories, positions)

    owner.sampler = record  # type: ignore[assignment]
    # The history is whole only if each token has been read before the next step starts.
    owner.runner.looks_ahead = False
