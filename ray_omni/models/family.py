"""What a model family supplies: its stages, and a frontend that plans each request's way through them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from ray_omni.engines.footprint import GIB, Footprint
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.replica import Replica
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.settings import Pool, Settings, Splittable, parse_section
from ray_omni.pipeline.worker.stage import Stage

S = TypeVar("S", bound=Pool)
_GPU = torch.device("cuda")


@dataclass(frozen=True)
class StageSpec:
    name: str
    #: Its block of the config. If that is `Splittable` and has a prefill block, the stage has two pools.
    settings: Pool
    build: Callable[[Replica], Stage]
    #: What a replica would take of a GPU, from config files alone. With None, it gets one only if the config says so.
    footprint: Callable[[Replica], Footprint] | None = None
    #: The share of a machine's cores that it uses by default.
    core_share: float = 0.25
    #: Whether a conversation's later turns should return to the replica that has its prefix.
    caches_conversations: bool = False


class PoolSpec(NamedTuple):
    id: PoolId
    stage: StageSpec
    settings: Pool


class Family(ABC):
    """Every process of a deployment makes one, so the constructor loads nothing. It ends by calling `declare`."""

    #: By name, in the order in which requests pass through them.
    pools: dict[str, PoolSpec]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.checkpoint = Checkpoint(settings.model, settings.revision_of(settings.model))

    @abstractmethod
    def frontend(self) -> Frontend:
        """For the ingress. It may load a tokenizer, but no weights."""

    def stage_settings(self, name: str, kind: type[S]) -> S:
        return parse_section(kind, self.settings.stages.get(name), f"stages.{name}", "this model has no such setting")

    def declare(self, *stages: StageSpec) -> None:
        names = [stage.name for stage in stages]
        for name, block in self.settings.stages.items():
            if block and name not in names:
                raise ConfigError(f"stages.{name}: this model has no such stage. It has {', '.join(names)}.")
        pools = []
        for stage in stages:
            if isinstance(stage.settings, Splittable) and stage.settings.prefill:
                pools.append(PoolSpec(PoolId(stage.name, "prefill"), stage, stage.settings.prefill))
            pools.append(PoolSpec(PoolId(stage.name), stage, stage.settings))
        self.pools = {str(pool.id): pool for pool in pools}

    def check(self) -> None:
        """Refuse what the stages could not do. Call it once the GPUs are shared out."""
        for pool in self.pools.values():
            if (pool.settings.gpus or 0) > 1 and not self.is_tensor_parallel(pool.id):
                raise ConfigError(f"{pool.id.config_key}.gpus: more than one is only for a thinker on the vllm engine")

    def check_files(self) -> None:  # noqa: B027
        """Refuse a model that every replica would fail to load. It fetches no weights."""

    def footprint(self, name: str, **keys: Any) -> Footprint | None:
        """That of a pool on a GPU, with `keys` in place of its own."""
        pool, stage, own = self.pools[name]
        replica = Replica(pool, own.model_copy(update=keys), _GPU, self.dtype_on(_GPU))
        return stage.footprint(replica) if stage.footprint else None

    def is_tensor_parallel(self, pool: PoolId) -> bool:
        return False

    def commits(self) -> dict[str, str]:
        """The commit of each hub id that the stages load from, as of now."""
        return self.checkpoint.commit()

    def download(self) -> None:
        """Fetch every stage's weights now, where the user can watch."""
        self.checkpoint.download_weights()

    def dtype_on(self, device: torch.device) -> torch.dtype:
        return getattr(torch, self.settings.dtype or ("float32" if device.type == "cpu" else "bfloat16"))

    @torch.inference_mode()
    def build_stage(self, name: str, device: torch.device, threads: int = 1) -> Stage:
        pool, stage, own = self.pools[name]
        gpus = float(device.type != "cpu") if own.gpus is None else own.gpus
        keys = {"gpus": gpus, "threads": own.threads or threads}
        if device.type == "cuda" and (footprint := self.footprint(name)):
            # Unlike a reading of free memory, this makes no CUDA context, and no neighbour can skew it.
            share = torch.cuda.get_device_properties(device).total_memory * min(gpus or 1, 1)
            keys |= _fitted(pool, footprint, share)
        built = stage.build(Replica(pool, own.model_copy(update=keys), device, self.dtype_on(device)))
        if "max_requests" in own.model_fields_set:
            built.capacity = None
        return built


def _fitted(pool: PoolId, footprint: Footprint, share: float) -> dict[str, float]:
    """The key that sizes the KV cache as planned. A cluster that can grow is first checked here."""
    if footprint.need > share:
        raise ConfigError(
            f"{pool.config_key}.gpus: the {pool} needs {footprint.need / GIB:.1f} GiB, and its share of this GPU is "
            f"{share / GIB:.1f}. See `ray-omni plan`."
        )
    held = footprint.weights + footprint.cache_tokens(share) * footprint.token_bytes
    return {"memory_fraction": held / share} if footprint.token_bytes and not footprint.memory_fraction else {}
