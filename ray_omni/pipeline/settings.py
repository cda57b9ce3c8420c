"""The config keys that describe a model and its stages. docs/configuration.md explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

Share = Annotated[float, Field(gt=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_block(cls, value: Any) -> Any:
        """YAML reads a key with nothing under it as null."""
        return {} if value is None else value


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
        return {"max": value["min"], **value} if isinstance(value, dict) and "min" in value else value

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
    resources: dict[str, PositiveFloat] = {}


class Pool(Placement):
    """The replicas that run one stage, or the prefill half of one."""

    #: None shares out the cluster's GPUs, if it has any.
    gpus: NonNegativeFloat | None = None
    threads: PositiveInt | None = None
    max_requests: PositiveInt = 64
    max_batch_tokens: PositiveInt = 512
    #: None sizes the cache to the replica's share of its device.
    kv_cache_tokens: Annotated[int, Field(ge=32)] | None = None
    memory_fraction: Share = 0.85
    prefix_caching: bool = True
    cuda_graphs: bool = True

    @field_validator("gpus")
    @classmethod
    def _whole_above_one(cls, gpus: float | None) -> float | None:
        if gpus and gpus > 1 and gpus != int(gpus):
            raise ValueError("above 1, it must be a whole number")
        return gpus


class Splittable(Pool):
    prefill: Pool | None = None


class Listener(Pool):
    model: str = "openai/whisper-base"


class Thinker(Splittable):
    #: None picks vllm where the stage has a GPU and vLLM is installed.
    engine: Literal["torch", "vllm"] | None = None
    quantization: Literal["int8"] | None = None
    #: Passed on to vLLM's EngineArgs.
    vllm_args: dict[str, Any] = {}


class Talker(Splittable):
    first_audio: bool = False
    #: Piper voices, by name or as paths of .onnx files. The first is the default.
    voices: Annotated[tuple[str, ...], Field(min_length=1)] = ("en_US-ljspeech-medium", "en_US-john-medium")


class Vocoder(Pool):
    #: The blocks of context that Qwen2.5-Omni's DiT sees around each chunk.
    blocks_back: PositiveInt = 2
    blocks_ahead: PositiveInt = 1


class Stages(Section):
    listener: Listener = Listener()
    thinker: Thinker = Thinker()
    talker: Talker = Talker()
    vocoder: Vocoder = Vocoder()


class Flow(Section):
    """Limits on waiting and on running ahead."""

    #: Per ingress replica. Past it, the answer is 429.
    max_requests: PositiveInt = 128
    #: How far a stage may run ahead of whoever reads its output.
    tokens_ahead: PositiveInt = 512
    seconds_ahead: PositiveFloat = 30
    #: How long a request may wait for a stage, or make no progress.
    stall_timeout_s: PositiveFloat = 300
    #: A stage whose step takes longer is replaced.
    step_timeout_s: PositiveFloat = 120
    drain_timeout_s: NonNegativeFloat = 60


class Settings(Section):
    model: Annotated[str, Field(min_length=1)]
    #: None is float32 on a CPU and bfloat16 on a GPU.
    dtype: Literal["float32", "bfloat16"] | None = None
    stages: Stages = Stages()
    flow: Flow = Flow()
    #: A `Connector` class, as "module:Class".
    connector: Annotated[str, Field(pattern=r"^[\w.]+:\w+$")] = "ray_omni.cluster.object_store:ObjectStoreConnector"

    def pool(self, name: str) -> Pool:
        """The settings of a pool such as "talker" or "talker_prefill"."""
        stage = getattr(self.stages, name.removesuffix("_prefill"))
        return stage.prefill if name.endswith("_prefill") else stage


def config_key(pool: str) -> str:
    return pool if pool == "ingress" else "stages." + pool.replace("_prefill", ".prefill")
