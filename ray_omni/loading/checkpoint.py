"""Reads a model's files from a folder or the hub, fetching only those that are asked for."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.overrides import TorchFunctionMode

from ray_omni.common.errors import ConfigError
from ray_omni.loading.hub import MissingFile, fetch_file, fetch_folder, is_cached
from ray_omni.loading.quantised import PACKED_SUFFIXES, SCALE_SUFFIXES, dequantise
from ray_omni.loading.unread import joined, unread

M = TypeVar("M", bound=nn.Module)


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, subfolder: str = "") -> None:
        """A `subfolder`, with a slash at its end, has a config and weights of its own."""
        self.revision = revision
        self._subfolder = subfolder
        self.name = str(Path(name).expanduser()) if name.startswith("~") else name
        self._files: dict[str, Any] = {}

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def find(self, filename: str) -> Path | None:
        """The file's path, or None if the model has no such file."""
        try:
            return self.path(filename)
        except MissingFile:
            return None

    def path(self, filename: str) -> Path:
        filename = self._subfolder + filename
        if self.is_folder:
            path = Path(self.name, filename)
            if not path.is_file():
                raise MissingFile(f"model: {self.name} has no {filename}")
            return path
        path = fetch_file(self.name, filename, self.revision)
        # The hub's cache keeps a commit's files in a folder that is named after it. Later files come from that commit
        # too, and the hub is not asked again about those that are cached.
        self.revision = path.parents[filename.count("/")].name
        return path

    def folder(self, name: str) -> Path:
        """A folder of the model, with all of its files fetched. It does not exist if the model has no such folder."""
        if self.is_folder:
            return Path(self.name, self._subfolder, name)
        return fetch_folder(self.name, self._subfolder + name, self.revision)

    def commit(self, filename: str = "config.json") -> dict[str, str]:
        """The commit that the files come from, by hub id, going by one of its files. A folder has none."""
        if self.is_folder:
            return {}
        self.path(filename)
        assert self.revision
        return {self.name: self.revision}

    def json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        try:
            path = self.path(filename)
            return json.loads(path.read_bytes())
        except MissingFile:
            if optional:
                return {}
            raise
        except (json.JSONDecodeError, UnicodeError) as error:
            raise _damaged(path) from error

    def pretrained(self, kind: Any, **options: Any) -> Any:
        """Load one of transformers' classes from this revision."""
        with self.refusing_custom_code():
            return kind.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)

    @contextmanager
    def refusing_custom_code(self) -> Iterator[None]:
        """Wrap a call of transformers that has `trust_remote_code=False`. Without that, it would ask on stdin."""
        try:
            yield
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise ConfigError(
                f"model: {self.name} needs custom code of its own, which is never run. "
                "Use a checkpoint in a format that transformers has built in."
            ) from None

    def pretrained_model(self, kind: Any, **options: Any) -> Any:
        self.download_weights()  # Its errors say more than those of transformers.
        return self.pretrained(kind, **options)

    def download_weights(self) -> None:
        with suppress(MissingFile):  # Weights in another format are fetched when they are loaded.
            for shard in sorted(set(self._shards.values())):
                self._open(shard)

    def weight_files(self) -> list[Path]:
        """The safetensors files, which are fetched if need be. There are none for weights in another format."""
        with suppress(MissingFile):
            return [self.path(shard) for shard in sorted(set(self._shards.values()))]
        return []

    def stores_bfloat16(self, prefix: str) -> bool:
        """Whether every tensor under `prefix` is stored so. It reads only their headers."""
        with suppress(MissingFile, SafetensorError):  # Loading says which tensor is missing.
            shards = ((name, shard) for name, shard in self._shards.items() if name.startswith(prefix))
            return all(self._open(shard).get_slice(name).get_dtype() == "BF16" for name, shard in shards)
        return False

    def load(
        self,
        build: Callable[[], M],
        prefix: str,
        device: torch.device,
        dtype: torch.dtype,
        leave_unread: Callable[[M], Iterable[torch.Tensor]] = lambda module: (),
    ) -> M:
        """Build a module with no weights, then read each of its tensors straight to the device.

        The parameters that `leave_unread` picks become an `UnreadWeight` each.
        """
        module = without_weights(build)
        left = set(leave_unread(module))
        for owner_name, owner in module.named_modules():
            for leaf, blank in list(owner.named_parameters(recurse=False)):
                name = prefix + ".".join(filter(None, (owner_name, leaf)))
                weight: nn.Parameter = unread(blank.shape, dtype, partial(self._read_parts, name))
                if blank not in left:
                    weight = nn.Parameter(joined([weight], device), requires_grad=False)
                owner.register_parameter(leaf, weight)
            for leaf, buffer in list(owner.named_buffers(recurse=False)):
                setattr(owner, leaf, buffer.to(device))
        return module.eval()

    def read(self, name: str, into: torch.Tensor) -> None:
        self.check_readable(name.removesuffix("weight"))
        tensor = self.tensor(name)
        if tensor.shape != into.shape:
            raise ConfigError(f"model: tensor {name} is {list(tensor.shape)}, but the config needs {list(into.shape)}")
        if tensor.dtype.itemsize == 1:
            tensor = self._dequantised(name, tensor)
        into.copy_(tensor)

    def has_tensor(self, name: str) -> bool:
        return name in self._shards

    def tensor(self, name: str) -> torch.Tensor:
        """One tensor, on the host and as it is stored."""
        try:
            return self._open(self._shards[name]).get_tensor(name)
        except (KeyError, SafetensorError) as error:
            raise ConfigError(f"model: {self.name} has no tensor {name} that can be read") from error

    def check_readable(self, prefix: str) -> None:
        """Refuse weights under `prefix` that only vLLM can unpack. It reads only their names."""
        if packed := next((name for name in self._packed if name.startswith(prefix)), None):
            raise ConfigError(
                f"model: {packed} is quantised in a format that only a thinker on vLLM can use. "
                "Use a checkpoint that has this part in FP8, or not quantised."
            )

    def check_has_weights(self) -> None:
        """Only a folder is checked. Weights on the hub are not fetched until the model is known to fit."""
        folder = Path(self.name)
        if self.is_folder and not any([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
            raise ConfigError(f"model: {self.name} has no weights")

    def _dequantised(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        candidates = [name.removesuffix("weight") + suffix for suffix in SCALE_SUFFIXES]
        scales = next((candidate for candidate in candidates if candidate in self._shards), None)
        if not scales or tensor.ndim != 2:
            raise ConfigError(f"model: tensor {name} is stored as {tensor.dtype}, with no scales that we can use")
        # The two formats give the size of a block that shares a scale in different places.
        described = self.json("config.json").get("quantization_config", {})
        block = described.get("weight_block_size")
        for group in described.get("config_groups", {}).values():
            block = block or group["weights"].get("block_structure")
        return dequantise(tensor, self.tensor(scales), block)

    @cached_property
    def _packed(self) -> list[str]:
        return sorted(name for name in self._shards if name.endswith(PACKED_SUFFIXES))

    def _read_parts(self, name: str, into: torch.Tensor) -> None:
        """Read one parameter. Experts are stacked in memory and stored one by one."""
        experts, _, leaf = name.rpartition(".")
        if not experts.endswith(".experts") or name in self._shards:
            self.read(name, into)
            return
        stored = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for number, expert in enumerate(into):
            for part_name, part in zip(stored, expert.chunk(len(stored)), strict=True):
                self.read(f"{experts}.{number}.{part_name}.weight", part)

    @cached_property
    def _shards(self) -> dict[str, str]:
        """For each tensor's name, the file that holds it."""
        # The cache may not know that there is no index, and the hub may be down.
        whole = f"{self._subfolder}model.safetensors"
        is_whole = not self.is_folder and is_cached(self.name, whole, self.revision)
        if not is_whole and (index := self.json("model.safetensors.index.json", optional=True)):
            return index["weight_map"]
        return dict.fromkeys(self._open("model.safetensors").keys(), "model.safetensors")

    def _open(self, filename: str) -> Any:
        if filename not in self._files:
            try:
                path = self.path(filename)
                # Mapped pages would count against the process for as long as the file is open.
                self._files[filename] = safe_open(path, "pt", backend="pread")
            except SafetensorError as error:
                raise _damaged(path) from error
        return self._files[filename]


def _damaged(path: Path) -> ConfigError:
    # The hub's cache holds links, and would give the same file again if only the link were deleted.
    return ConfigError(f"model: {path.name} is cut short or damaged. Delete {path.resolve()} and fetch it again.")


class _NoRandomValues(TorchFunctionMode):
    """Drawing initial values for a meta tensor gives nothing, and would be most of the time that building takes."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.__name__.endswith(("normal_", "uniform_")):
            tensor = kwargs["tensor"] if "tensor" in kwargs else args[0]
            if tensor.is_meta:
                return tensor
        return function(*args, **kwargs)


def without_weights(build: Callable[[], M]) -> M:
    """Parameters go to the meta device, while buffers, which checkpoints leave out, are computed as usual."""
    builder = threading.get_ident()

    def blank(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or threading.get_ident() != builder:
            return None
        return nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(blank), _NoRandomValues():  # type: ignore[arg-type]
        return build()
