"""What a listener, a thinker and a voice have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.parts.verification import Verification
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.settings import Pool, Settings

S = TypeVar("S", bound=Pool)


@dataclass(frozen=True)
class PartConfig:
    """The config, as one part sees it."""

    #: The settings of the whole deployment.
    settings: Settings
    #: The part's own model: a hub id, a folder or a name.
    model: str
    #: The stage whose block names the model. It is None if the top-level `model` does.
    named_in: str | None = None

    @property
    def key(self) -> str:
        """The config key that names the model, for error messages."""
        return f"stages.{self.named_in}.model" if self.named_in else "model"

    @property
    def revision(self) -> str | None:
        return self.settings.revision_of(self.model)

    def stage_settings(self, stage: str, kind: type[S]) -> S:
        """Check a stage's block against `kind`. The key that names the part is not one of the part's own settings."""
        return self.settings.stage_settings(stage, kind, without=["model"] if stage == self.named_in else [])


class ModelPart(ABC):
    """One model of a deployment. It owns its settings, its stages and its files.

    Every process of the deployment makes one. So the constructor may read config files, but must load nothing.
    """

    #: The blocks under `stages` that the part reads in the ingress, with no stage of that name.
    ingress_blocks: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: PartConfig) -> None:
        self.config = config
        self.checkpoint = Checkpoint(config.model, config.revision)

    @abstractmethod
    def stages(self) -> Sequence[StageSpec]:
        """The part's stages, in the order in which a request passes through them."""

    @abstractmethod
    def describe(self, info: ModelInfo) -> ModelInfo:
        """Add what this part can do to `info`. The ingress calls it once, so it may load a tokenizer."""

    def check(self) -> None:  # noqa: B027
        """Refuse settings that the stages could not honour. It is called once every pool's `gpus` is known."""

    def check_files(self) -> None:
        """Refuse a model that every replica would fail to load. It must fetch no weights."""
        self.checkpoint.check_has_weights()

    def commits(self) -> dict[str, str]:
        """For each hub id that the part loads from, the commit that its revision is at now."""
        return self.checkpoint.commit()

    def download(self) -> None:
        """Fetch the part's weights."""
        self.checkpoint.download_weights()

    def is_tensor_parallel(self, pool: PoolId) -> bool:
        """Whether a replica of this pool can use several GPUs."""
        return False

    def verification(self) -> Verification | None:
        """How `ray-omni verify` checks this part, if it has a reference."""
        return None
