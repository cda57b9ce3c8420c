"""Carries a prompt's processed media and rotary positions through vLLM's scheduler to the model.

A video and its sound become one feature. As two, they would overlap: vLLM would then leave the sound out of
some blocks' hashes, and misplace embeddings where a chunk starts inside the sound.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)

from ray_omni.common.errors import BadRequest, NumericalError
from ray_omni.engines.prompt import MediaItem, Prompt
from ray_omni.engines.vllm.rotary import pack_positions

VALUES = "values"
_KINDS = ("audio", "image", "video")
Features = dict[str, torch.Tensor]


def check(prompt: Prompt) -> None:
    """Refuse what would fail inside a batch."""
    for item in prompt.media:
        if item.values.dim() != 2 or (item.kind != "audio" and math.prod(item.grid) != len(item.values)):
            raise BadRequest(f"The {item.kind} input has the wrong shape.", "messages")
        if not item.values.isfinite().all():
            raise NumericalError(f"The {item.kind} input has values that are not finite.", "messages")


def features(prompt: Prompt, salt: int) -> list[MultiModalFeatureSpec]:
    """The prompt's media as vLLM's scheduler takes them. The first also carries the prompt's rotary positions."""
    specs: list[MultiModalFeatureSpec] = []
    count = len(prompt.token_ids)
    positions = torch.arange(count).expand(3, -1) if prompt.positions is None else prompt.positions
    for item, *sound in _groups(prompt):
        indices = torch.tensor(sorted(i for part in (item, *sound) for i in part.indices))
        start = int(indices[0])
        end = int(indices[-1]) + 1
        fields = {
            VALUES: item.values,
            "scaling": torch.tensor([item.mean, item.deviation]),
            "kind": torch.tensor(_KINDS.index(item.kind)),
            "grid": torch.tensor(item.grid),
            "is_sound": torch.isin(indices, torch.tensor(sound[0].indices if sound else [-1])),
        }
        if sound:
            fields["sound"] = sound[0].values
        if not specs:
            fields["positions"] = pack_positions(positions)
        # This keys the prefix cache too, and the same frames at another rate have other keys and values.
        digest = hashlib.sha256(repr([salt, item.kind, *(part.digest for part in (item, *sound))]).encode())
        digest.update((positions[:, start:end] - positions[0, start]).numpy().tobytes())
        digest.update(fields["is_sound"].numpy().tobytes())
        # They stay on the host, and go to the device one slice at a time.
        data = {
            name: MultiModalFieldElem(own, MultiModalBatchedField(keep_on_cpu=True)) for name, own in fields.items()
        }
        filled = None if len(indices) == end - start else torch.isin(torch.arange(start, end), indices)
        place = PlaceholderRange(start, end - start, filled)
        specs.append(MultiModalFeatureSpec(MultiModalKwargsItem(data), item.kind, digest.hexdigest(), place))
    return specs


def _groups(prompt: Prompt) -> list[list[MediaItem]]:
    """The items in prompt order, each alone or as [video, sound]."""
    indices = [index for item in prompt.media for index in item.indices]
    if len(set(indices)) < len(indices) or not all(0 <= i < len(prompt.token_ids) for i in indices):
        raise BadRequest("The media do not fit their places in the prompt.", "messages")
    groups: list[list[MediaItem]] = []
    for item in sorted((item for item in prompt.media if item.indices), key=lambda item: item.indices[0]):
        if groups and item.indices[0] < max(part.indices[-1] for part in groups[-1]):
            groups[-1] = sorted([*groups[-1], item], key=lambda part: part.kind == "audio")
            if [part.kind for part in groups[-1]] != ["video", "audio"]:
                raise BadRequest("Only a video and its sound can be interleaved.", "messages")
        else:
            groups.append([item])
    return groups


def rotary_positions(count: int, specs: Sequence[MultiModalFeatureSpec]) -> tuple[torch.Tensor, int]:
    """The packed positions of the first `count` tokens, and how far later positions are from their indices."""
    if not specs or "positions" not in specs[0].data:
        return torch.arange(count).repeat(3, 1), 0
    known = specs[0].data["positions"].data
    shift = int(known[:, -1].max()) + 1 - known.shape[1]
    return torch.cat([known, torch.arange(known.shape[1], count).expand(3, -1) + shift], 1), shift


def unbatch(batch: dict[str, Any]) -> Iterator[Features]:
    """Items are encoded one by one, because padding to a longer clip changes a short clip's embeddings."""
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def length(item: Features) -> int:
    return len(item["is_sound"])


def embed(encoder: Callable[..., Sequence[torch.Tensor]], item: Features, device: torch.device) -> torch.Tensor:
    def encode(kind: Any, values: torch.Tensor, *scaling: list[float]) -> torch.Tensor:
        whole = MediaItem(kind, values, item["grid"].tolist(), [], b"", *scaling)
        return torch.cat([encode_slice(encoder, part, device) for part in whole.slices()])

    embeddings = encode(_KINDS[item["kind"]], item[VALUES], *item["scaling"].tolist())
    if "sound" in item:
        sound = encode("audio", item["sound"])
        # A video's embeddings may go on with its deepstack features. Zeros there add nothing.
        sound = torch.nn.functional.pad(sound, (0, embeddings.shape[1] - sound.shape[1]))
        embeddings = torch.cat([embeddings, sound])
        # This gives each position of the prompt its row among the pictures' rows and then the sound's.
        order = item["is_sound"].int().argsort(stable=True).argsort()
        if len(embeddings) == len(order):
            embeddings = embeddings[order.to(embeddings.device)]
    if len(embeddings) != length(item):
        raise ValueError(f"{len(embeddings)} embeddings for {length(item)} positions")
    return embeddings


def encode_slice(encoder: Callable, item: MediaItem, device: torch.device) -> torch.Tensor:
    values = item.features(device)
    grid = torch.tensor([item.grid])
    if item.kind == "image":
        return encoder(pixel_values=values, image_grid_thw=grid)[0]
    if item.kind == "video":
        return encoder(pixel_values_videos=values, video_grid_thw=grid)[0]
    frames = values.shape[1]
    return encoder(
        input_audio_features=values,
        audio_feature_lengths=torch.tensor([frames]),
        feature_attention_mask=torch.ones(1, frames),
    )[0]
