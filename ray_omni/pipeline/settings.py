"""The config keys that every model has. docs/configuration.md explains each."""

import copy
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ray_omni.common.section import NULL_IS_EMPTY, Section, parse_section
from ray_omni.pipeline.protocol.graph import PoolId


class ReadBy:
    """Marks a key of a stage's block with who reads it besides the stage: other stages, or `INGRESS`.

    A change to the key restarts only its readers. A model's own key that has no mark is taken to be read by all.
    """

    def __init__(self, *readers: str) -> None:
        self.readers = readers


class ReplicaRange(Section):
    min: PositiveInt = 1
    max: PositiveInt = 1
    #: Requests that could run, per replica, above which another replica starts.
    target: PositiveFloat = 16
    upscale_delay_s: NonNegativeFloat = 10
    downscale_delay_s: NonNegativeFloat = 300

    @model_validator(mode="before")
    @classmethod
    def _from_count(cls, value: Any) -> Any:
        if isinstance(value, int | str):
            return {"min": value, "max": value}
        if isinstance(value, dict) and "min" in value:
            return {"max": value["min"], **value}
        return value

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max < self.min:
            raise ValueError("max is below min")
        return self


class Placement(Section):
    """Where the replicas of a deployment run."""

    replicas: ReplicaRange = ReplicaRange()
    cpus: NonNegativeFloat = 0
    accelerator_type: str | None = None
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    #: Serve takes no more than 100.
    max_replicas_per_node: Annotated[int, Field(ge=1, le=100)] | None = None
    #: Whether a new replica starts before the one that it replaces stops. None does so if the cluster has room.
    rolling: bool | None = None


class Pool(Placement):
    """The replicas that run one stage, or the prefill half of one. A stage's own settings extend this."""

    #: The keys that have another default where the replica is on a GPU.
    gpu_defaults: ClassVar[Mapping[str, Any]] = {}

    #: None shares out the cluster's GPUs, if it has any.
    gpus: NonNegativeFloat | None = None
    threads: PositiveInt | None = None
    max_requests: PositiveInt = 64

    @field_validator("gpus")
    @classmethod
    def _whole_above_one(cls, gpus: float | None) -> float | None:
        if gpus and gpus > 1 and gpus != int(gpus):
            raise ValueError("above 1, it must be a whole number")
        return gpus

    def on_gpu(self) -> Self:
        """These settings for a replica on a GPU."""
        unset = {key: value for key, value in self.gpu_defaults.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)


P = TypeVar("P", bound=Pool)


class Splittable(Pool):
    """For a stage that can compute prompts in a pool of their own."""

    prefill: Pool | None = None


class Flow(Section):
    """Limits on waiting and on running ahead."""

    #: Per ingress replica. Past it, the answer is 429.
    max_requests: PositiveInt = 128
    #: Per ingress replica. While the media of its requests take this much, no more are prepared.
    max_media_bytes: PositiveInt = 2 * 2**30
    #: Per ingress replica: the bodies that are being read, or whose requests are running. Others wait to be read.
    max_upload_bytes: PositiveInt = 512 * 2**20
    #: Per ingress replica. With None, each replica measures how many calls it can carry.
    max_calls: PositiveInt | None = None
    #: Per ingress replica: the sound and the conversations of all calls.
    max_call_bytes: PositiveInt = 512 * 2**20
    #: How long a client may pause while it sends a request.
    read_timeout_s: PositiveFloat = 30
    #: A call or a speech socket whose client sends nothing for this long is closed.
    idle_timeout_s: PositiveFloat = 900
    #: For how long a call that has lost its connection can be resumed.
    resume_timeout_s: PositiveFloat = 120
    #: How far a stage may run ahead of whoever reads its output.
    tokens_ahead: PositiveInt = 512
    seconds_ahead: PositiveFloat = 30
    #: How long a request may wait for a stage or for its client, or make no progress.
    stall_timeout_s: PositiveFloat = 300
    #: A stage whose step takes longer is replaced.
    step_timeout_s: PositiveFloat = 120
    drain_timeout_s: NonNegativeFloat = 60


class Settings(Section):
    model: Annotated[str, Field(min_length=1)]
    #: A branch, a tag or a commit of `model` on the hub.
    revision: str | None = None
    #: The same for any hub id that the model uses. It comes before `revision`.
    revisions: dict[str, str] = Field(default_factory=dict)
    #: None is float32 on a CPU and bfloat16 on a GPU.
    dtype: Literal["float32", "bfloat16"] | None = None
    #: A block for each stage, which the model's family checks against that stage's own settings.
    stages: Annotated[dict[str, dict[str, Any] | None], NULL_IS_EMPTY] = Field(default_factory=dict)
    flow: Flow = Flow()
    #: A `Connector` class, as "module:Class".
    connector: Annotated[str, Field(pattern=r"^[\w.]+:\w+$")] = "ray_omni.cluster.object_store:ObjectStoreConnector"

    def revision_of(self, name: str) -> str | None:
        return self.revisions.get(name, self.revision if name == self.model else None)

    def stage_settings(self, stage: str, kind: type[P], without: Collection[str] = ()) -> P:
        """Check a stage's block against `kind`, leaving out the keys in `without`."""
        block = {key: value for key, value in (self.stages.get(stage) or {}).items() if key not in without}
        return parse_section(kind, block, f"stages.{stage}", unknown="this model has no such setting")

    def leaves_out(self, stage: str) -> bool:
        """Whether the stage's block asks for no model."""
        return self.stages.get(stage) == {"model": None}

    def with_pool_key(self, key: str, values: Mapping[PoolId, Any]) -> Self:
        """A copy in which `key` is set for each of these pools."""
        stages = copy.deepcopy(self.stages)
        for pool, value in values.items():
            block = stages.get(pool.stage) or {}
            stages[pool.stage] = block
            if pool.role:
                block = block[pool.role]
            block[key] = value
        return self.model_copy(update={"stages": stages})
