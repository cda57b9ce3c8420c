"""Turns messages into a Qwen omni prompt: media features, their placeholder tokens and rotary positions."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch

from ray_omni.engines.prompt import MediaItem, Prompt
from ray_omni.models.chat.format import ChatFormat
from ray_omni.models.planning import at_rate
from ray_omni.models.qwen.scaling import Scaling
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.request import Audio, Image, Message, Request, Video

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


class PromptWriter:
    def __init__(self, processor: Any, chat: ChatFormat, config: Any, rules: MediaRules, scaling: Scaling) -> None:
        self._processor, self._chat, self._rules, self._scaling = processor, chat, rules, scaling
        self._per_second = config.position_id_per_seconds
        self._merge = config.vision_config.spatial_merge_size
        self._tokens = {"audio": config.audio_token_id, "image": config.image_token_id, "video": config.video_token_id}
        tokenizer = chat.tokenizer
        self._sound_marks = tokenizer.convert_tokens_to_ids([tokenizer.audio_bos_token, tokenizer.audio_eos_token])

    def write(self, messages: Sequence[Message], request: Request | None = None) -> Prompt:
        """`messages` are the request's own, and any text that the family adds. An error counts only the first."""
        media = [
            (f"messages[{m}].content[{p}]", part)
            for m, message in enumerate(request.messages if request else messages)
            for p, part in enumerate(message.parts)
            if not isinstance(part, str)
        ]
        template_ids = self._chat.prompt(messages, request)
        if not media:
            return Prompt(template_ids)
        placeholders = [token for token in template_ids if token in self._tokens.values()]
        if placeholders != [self._tokens[type(part).__name__.lower()] for _, part in media]:
            raise BadRequest("The model's chat template has no place for some of this media.", "messages")
        sounds = [part.sound if isinstance(part, Video) else part for _, part in media]
        heard = [sound for sound in sounds if isinstance(sound, Audio)]
        # Before the features are made, since they take many times the memory of the media.
        seen = [part for _, part in media if not isinstance(part, Audio)]
        least = sum(map(self._least_tokens, heard)) + sum(map(self._picture_tokens, seen))
        self._chat.check_tokens(len(template_ids) - len(media) + least)
        clips = iter(self._hear(heard))
        parts, layout = iter(media), _Layout()
        for token in template_ids:
            if token in self._tokens.values():
                self._place(layout, *next(parts), clips)
                self._chat.check_tokens(len(layout.tokens))
            else:
                layout.add_text(token)
        return Prompt(layout.tokens, torch.tensor(layout.positions).T.contiguous() if seen else None, layout.media)

    def _least_tokens(self, clip: Audio) -> int:
        extractor = self._processor.feature_extractor
        return self._rules.audio_tokens(max(int(clip.seconds * extractor.sampling_rate) // extractor.hop_length - 1, 1))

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
        cells: list[tuple[MediaItem, list[float]]] = []
        if not isinstance(part, Audio):
            try:
                cells += self._see(part)
            except ValueError as error:
                raise BadRequest(f"The model cannot take this picture: {error}", param) from None
        with_sound = isinstance(part, Video) and part.sound is not None
        if with_sound or isinstance(part, Audio):
            clip = next(clips)
            cells += [(clip, [float(t)] * 3) for t in range(self._rules.audio_tokens(clip.values.shape[1]))]
        if with_sound:
            turn = self._rules.turn_length
            cells.sort(key=lambda cell: cell[1][0] // turn if turn else cell[1][0])
            layout.add_text(self._sound_marks[0], repeat_position=self._rules.whole_positions)
        start = layout.next_position
        layout.add_media([(self._tokens[item.kind], item, place) for item, place in cells])
        if with_sound:
            # transformers counts on from the last turn alone, even if an earlier one reached further.
            last_item, last_place = cells[-1]
            last_turn = [p for item, p in cells if item is last_item and turn and p[0] // turn == last_place[0] // turn]
            tail = list(takewhile(lambda cell: cell[0] is last_item, reversed(cells)))
            layout.next_position = start + max(map(max, last_turn or [place for _, place in tail])) + 1
            layout.add_text(self._sound_marks[1])
            layout.next_position -= self._rules.whole_positions

    def _see(self, part: Image | Video) -> list[tuple[MediaItem, list[float]]]:
        options = {
            "return_tensors": "pt",
            "input_data_format": "channels_last",
            "do_rescale": False,
            "do_normalize": False,
        }
        if isinstance(part, Image):
            processor, seconds = self._processor.image_processor, 1.0
            made = processor(images=[part.pixels.copy()], size=self._scaling.image_size, **options)
            item = _item("image", made["pixel_values"], made["image_grid_thw"][0].tolist())
        else:
            processor, (part, size) = self._processor.video_processor, self._scaling.fit_video(part)
            seconds, step = processor.temporal_patch_size / part.fps, _VIDEO_SLICE * processor.temporal_patch_size
            slices = [
                processor(videos=[part.frames[start : start + step].copy()], size=size, **options)
                for start in range(0, len(part.frames), step)
            ]
            grids = torch.cat([made["video_grid_thw"] for made in slices])
            values = torch.cat([made["pixel_values_videos"] for made in slices])
            item = _item("video", values, [int(grids[:, 0].sum()), *grids[0, 1:].tolist()], seconds)
        item.mean, item.deviation = (
            (torch.tensor(own) * (1 / processor.rescale_factor)).tolist()
            for own in (processor.image_mean, processor.image_std)
        )
        times = torch.arange(item.grid[0]) * torch.tensor(seconds) * self._per_second
        times = times.floor() if self._rules.whole_positions else times
        rows, columns = (torch.arange(patches // self._merge).float() for patches in item.grid[1:])
        return [(item, place) for place in torch.cartesian_prod(times, rows, columns).tolist()]

    def _hear(self, clips: Sequence[Audio]) -> list[MediaItem]:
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
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[list[float]] = []
        self.media: list[MediaItem] = []
        self.next_position = 0.0

    def add_text(self, token: int, repeat_position: bool = False) -> None:
        self.next_position -= repeat_position
        self.tokens.append(token)
        self.positions.append([self.next_position] * 3)
        self.next_position += 1

    def add_media(self, cells: list[tuple[int, MediaItem, list[float]]]) -> None:
        start = self.next_position
        for token, item, place in cells:
            if not item.indices:
                self.media.append(item)
            item.indices.append(len(self.tokens))
            self.tokens.append(token)
            self.positions.append([start + axis for axis in place])
        self.next_position = start + max(max(place) for _, _, place in cells) + 1


def _item(kind: Any, values: torch.Tensor, grid: list[int], seconds: float = 0) -> MediaItem:
    values = values.contiguous()
    digest = hashlib.blake2b(repr((kind, values.shape, grid, seconds)).encode(), digest_size=16)
    digest.update(values.numpy().data)
    return MediaItem(kind, values, grid, [], digest.digest())
