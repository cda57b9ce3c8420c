"""Turns messages into a Qwen omni prompt: media features, their placeholder tokens and rotary positions."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from ray_omni.common.errors import BadRequest
from ray_omni.engines.prompt import MediaItem, Prompt
from ray_omni.media.items import Audio, Image, Video
from ray_omni.media.resample import at_rate
from ray_omni.models.shared.qwen_omni.scaling import Scaling
from ray_omni.pipeline.protocol.request import Message, media_in
from ray_omni.text.chat.format import ChatFormat

#: Shorter clips are padded with silence, since the encoders need a few frames.
_SHORTEST_CLIP_S = 0.05
#: A video goes through its processor this many patches of time at once, since that makes several copies.
_VIDEO_SLICE = 8


@dataclass(frozen=True)
class MediaRules:
    """Where the families differ."""

    #: How many tokens a number of mel frames becomes.
    audio_tokens: Callable[[int], int]
    #: Silence after each clip, which changes its last frames. None pads every clip to the longest.
    audio_padding: int | None
    #: Positions per turn when a video and its sound take turns. None merges them position by position.
    turn_length: int | None
    #: Whether times are rounded down, and the two marks on each side of a video with sound share a position.
    whole_positions: bool


class _Cell(NamedTuple):
    """One token of a media item."""

    item: MediaItem
    #: Its time, row and column, from the start of the item.
    place: list[float]

    @property
    def time(self) -> float:
        return self.place[0]


class PromptWriter:
    def __init__(self, processor: Any, chat: ChatFormat, config: Any, rules: MediaRules, scaling: Scaling) -> None:
        self._processor = processor
        self._chat = chat
        self._rules = rules
        self._scaling = scaling
        self._per_second = config.position_id_per_seconds
        self._merge = config.vision_config.spatial_merge_size
        self._tokens = {"audio": config.audio_token_id, "image": config.image_token_id, "video": config.video_token_id}
        tokenizer = chat.tokenizer
        self._sound_marks = tokenizer.convert_tokens_to_ids([tokenizer.audio_bos_token, tokenizer.audio_eos_token])

    def write(self, template_ids: list[int], messages: Sequence[Message]) -> Prompt:
        """Put the messages' media in the places of their placeholders."""
        media = media_in(messages)
        if not media:
            return Prompt(template_ids)
        placeholders = [token for token in template_ids if token in self._tokens.values()]
        if placeholders != [self._tokens[part.kind] for _, part in media]:
            raise BadRequest("The model's chat template has no place for some of this media.", "messages")
        sounds = [part.sound if isinstance(part, Video) else part for _, part in media]
        heard = [sound for sound in sounds if isinstance(sound, Audio)]
        # The length is checked before the features are made, since they take many times the memory of the media.
        seen = [part for _, part in media if not isinstance(part, Audio)]
        least = sum(map(self._least_tokens, heard)) + sum(map(self._picture_tokens, seen))
        self._chat.check_tokens(len(template_ids) - len(media) + least)
        clips = iter(self._audio_items(heard))
        parts = iter(media)
        layout = _Layout()
        for token in template_ids:
            if token in self._tokens.values():
                self._place(layout, *next(parts), clips)
                self._chat.check_tokens(len(layout.tokens))
            else:
                layout.add_text(token)
        # Without pictures, the positions just count up.
        positions = torch.tensor(layout.positions).T.contiguous() if seen else None
        return Prompt(layout.tokens, positions, layout.media)

    def _least_tokens(self, clip: Audio) -> int:
        extractor = self._processor.feature_extractor
        frames = int(clip.seconds * extractor.sampling_rate) // extractor.hop_length
        return self._rules.audio_tokens(max(frames - 1, 1))

    def _picture_tokens(self, part: Image | Video) -> int:
        processor = self._processor
        try:
            if isinstance(part, Image):
                size = self._scaling.image_size
                patches = processor.image_processor.get_number_of_image_patches(*part.pixels.shape[:2], {"size": size})
            else:
                part, size = self._scaling.fit_video(part)
                patches = processor.video_processor.get_num_of_video_patches(*part.frames.shape[:3], {"size": size})
        except ValueError:
            return 0  # It is refused later, by name.
        return patches // self._merge**2

    def _place(self, layout: "_Layout", param: str, part: Audio | Image | Video, clips: Iterator[MediaItem]) -> None:
        """Add one media part to the prompt. `clips` has the features of all the prompt's sounds, in order."""
        if isinstance(part, Audio):
            layout.add_media(self._audio_cells(next(clips)), self._tokens)
            return
        try:
            cells = self._picture_cells(part)
        except ValueError as error:
            raise BadRequest(f"The model cannot take this picture: {error}", param) from None
        if isinstance(part, Video) and part.sound:
            self._place_with_sound(layout, cells + self._audio_cells(next(clips)))
        else:
            layout.add_media(cells, self._tokens)

    def _place_with_sound(self, layout: "_Layout", cells: list[_Cell]) -> None:
        """Interleave a video and its sound by time, between two marks."""
        turn = self._rules.turn_length
        cells = sorted(cells, key=lambda cell: cell.time // turn if turn else cell.time)
        opening_mark, closing_mark = self._sound_marks
        layout.add_text(opening_mark, repeat_position=self._rules.whole_positions)
        start = layout.next_position
        layout.add_media(cells, self._tokens)

        # transformers counts on from the last turn alone, even if an earlier one reached further.
        last = cells[-1]
        if turn:
            last_turn = [cell for cell in cells if cell.item is last.item and cell.time // turn == last.time // turn]
        else:
            last_turn = list(takewhile(lambda cell: cell.item is last.item, reversed(cells)))
        layout.next_position = start + max(max(cell.place) for cell in last_turn) + 1
        layout.add_text(closing_mark)
        if self._rules.whole_positions:
            layout.next_position -= 1

    def _audio_cells(self, clip: MediaItem) -> list[_Cell]:
        count = self._rules.audio_tokens(clip.values.shape[1])
        return [_Cell(clip, [float(time)] * 3) for time in range(count)]

    def _picture_cells(self, part: Image | Video) -> list[_Cell]:
        options = {
            "return_tensors": "pt",
            "input_data_format": "channels_last",
            "do_rescale": False,
            "do_normalize": False,
        }
        if isinstance(part, Image):
            processor = self._processor.image_processor
            seconds = 1.0
            made = processor(images=[part.pixels.copy()], size=self._scaling.image_size, **options)
            item = _item("image", made["pixel_values"], made["image_grid_thw"][0].tolist())
        else:
            processor = self._processor.video_processor
            part, size = self._scaling.fit_video(part)
            seconds = processor.temporal_patch_size / part.fps
            step = _VIDEO_SLICE * processor.temporal_patch_size
            slices = [
                processor(videos=[part.frames[start : start + step].copy()], size=size, **options)
                for start in range(0, len(part.frames), step)
            ]
            grids = torch.cat([made["video_grid_thw"] for made in slices])
            values = torch.cat([made["pixel_values_videos"] for made in slices])
            item = _item("video", values, [int(grids[:, 0].sum()), *grids[0, 1:].tolist()], seconds)
        # The values are still bytes, so the mean and the deviation are scaled to match.
        scale = 1 / processor.rescale_factor
        item.mean = (torch.tensor(processor.image_mean) * scale).tolist()
        item.deviation = (torch.tensor(processor.image_std) * scale).tolist()
        times = torch.arange(item.grid[0]) * torch.tensor(seconds) * self._per_second
        if self._rules.whole_positions:
            times = times.floor()
        rows, columns = (torch.arange(patches // self._merge).float() for patches in item.grid[1:])
        return [_Cell(item, place) for place in torch.cartesian_prod(times, rows, columns).tolist()]

    def _audio_items(self, clips: Sequence[Audio]) -> list[MediaItem]:
        extractor = self._processor.feature_extractor
        waves = [at_rate(clip, extractor.sampling_rate) for clip in clips]
        shortest = round(_SHORTEST_CLIP_S * extractor.sampling_rate)
        waves = [torch.nn.functional.pad(wave, (0, max(shortest - len(wave), 0))) for wave in waves]
        items = []
        for wave in waves:
            padding = self._rules.audio_padding
            made = extractor(
                wave.numpy(),
                sampling_rate=extractor.sampling_rate,
                padding="max_length",
                max_length=max(map(len, waves)) if padding is None else len(wave) + padding,
                truncation=False,
                return_attention_mask=True,
                return_tensors="pt",
            )
            items.append(_item("audio", made["input_features"][0, :, : int(made["attention_mask"].sum())], []))
        return items


class _Layout:
    """A prompt as it is being written."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[list[float]] = []
        self.media: list[MediaItem] = []
        self.next_position = 0.0

    def add_text(self, token: int, repeat_position: bool = False) -> None:
        if repeat_position:
            self.next_position -= 1
        self.tokens.append(token)
        self.positions.append([self.next_position] * 3)
        self.next_position += 1

    def add_media(self, cells: Sequence[_Cell], tokens: Mapping[str, int]) -> None:
        """`tokens` has the placeholder for each kind of item."""
        start = self.next_position
        for item, place in cells:
            if not item.indices:
                self.media.append(item)
            item.indices.append(len(self.tokens))
            self.tokens.append(tokens[item.kind])
            self.positions.append([start + axis for axis in place])
        self.next_position = start + max(max(cell.place) for cell in cells) + 1


def _item(kind: Any, values: torch.Tensor, grid: list[int], seconds: float = 0) -> MediaItem:
    values = values.contiguous()
    digest = hashlib.blake2b(repr((kind, values.shape, grid, seconds)).encode(), digest_size=16)
    digest.update(values.numpy().data)
    return MediaItem(kind, values, grid, [], digest.digest())
