"""The config keys of a stage that runs an engine. docs/configuration.md explains each."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from ray_omni.pipeline.protocol.graph import INGRESS
from ray_omni.pipeline.settings import Pool, ReadBy, Splittable


class GraphSettings(Pool):
    cuda_graphs: bool = True


class EngineSettings(GraphSettings):
    """A pool with a KV cache."""

    # Each step reads all the weights, so on a GPU a long prompt should take few of them.
    gpu_defaults: ClassVar[Mapping[str, Any]] = {"max_batch_tokens": 2048}

    max_batch_tokens: PositiveInt = 512
    #: None sizes the cache to the replica's share of its device.
    kv_cache_tokens: Annotated[int, Field(ge=32)] | None = None
    #: None leaves out just the stage's working memory.
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    prefix_caching: bool = True


class SplitEngineSettings(EngineSettings, Splittable):
    prefill: EngineSettings | None = None


class ThinkerSettings(SplitEngineSettings):
    #: None picks vllm where the stage has a GPU and vLLM is installed.
    engine: Literal["torch", "vllm"] | None = None
    quantization: Literal["int8", "int4"] | None = None
    #: Replaces keys of the checkpoint's generation_config.json.
    generation_config: Annotated[dict[str, Any], ReadBy(INGRESS)] = Field(default_factory=dict)
    #: Whether the choice step drops arguments that do not come from the conversation.
    check_arguments: Annotated[bool, ReadBy(INGRESS)] = True
    #: Passed on to vLLM's EngineArgs.
    vllm_args: dict[str, Any] = Field(default_factory=dict)


#: The keys of placement and of the engines. Only their own stage reads them, unless they are marked with `ReadBy`.
UNSHARED_KEYS = frozenset(ThinkerSettings.model_fields)
