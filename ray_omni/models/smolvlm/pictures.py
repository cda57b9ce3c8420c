"""Cuts a picture into tiles, and puts their tokens into a prompt."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from ray_omni.common.errors import BadRequest
from ray_omni.engines.prompt import MediaItem, Prompt
from ray_omni.media.items import Image
from ray_omni.pipeline.protocol.request import Message, media_in
from ray_omni.text.chat.format import ChatFormat


def processor_options(image_processor: Any, most_tiles: int | None) -> dict[str, Any]:
    """The options under which the processor makes no more tiles than this. One tile always shows the whole picture."""
    if most_tiles is None:
        return {}
    tile = image_processor.max_image_size["longest_edge"]
    across = max(math.isqrt(most_tiles - 1), 1)
    longest_edge = min(across * tile, image_processor.size["longest_edge"])
    return {
        "size": {"longest_edge": longest_edge},
        "do_image_splitting": across > 1 and image_processor.do_image_splitting,
    }


class PictureWriter:
    def __init__(self, processor: Any, chat: ChatFormat, most_tiles: int | None) -> None:
        self._processor = processor
        self._chat = chat
        self._options = processor_options(processor.image_processor, most_tiles)

    def write(self, template_ids: list[int], messages: Sequence[Message]) -> Prompt:
        """Put the messages' pictures in the places of their placeholders."""
        placeholder = self._processor.image_token_id
        pictures = [part for _, part in media_in(messages) if isinstance(part, Image)]
        if template_ids.count(placeholder) != len(pictures):
            raise BadRequest("The model's chat template has no place for some of these pictures.", "messages")
        prompt = Prompt([])
        remaining = iter(pictures)
        for token in template_ids:
            if token == placeholder:
                self._add_picture(prompt, next(remaining))
                self._chat.check_tokens(len(prompt.token_ids))
            else:
                prompt.token_ids.append(token)
        return prompt

    def _add_picture(self, prompt: Prompt, picture: Image) -> None:
        processor = self._processor
        images = processor.image_processor
        # The tiles stay bytes, which take a quarter of the room of floats. The thinker normalises them.
        made = images(
            [[torch.tensor(picture.pixels).permute(2, 0, 1)]],
            input_data_format="channels_first",
            do_rescale=False,
            do_normalize=False,
            return_row_col_info=True,
            return_tensors="pt",
            **self._options,
        )
        tokens = processor.tokenizer.backend_tokenizer.encode(
            processor.replace_image_token(made, 0), add_special_tokens=False
        ).ids
        places = [len(prompt.token_ids) + at for at, token in enumerate(tokens) if token == processor.image_token_id]
        prompt.token_ids += tokens

        mean = [value / images.rescale_factor for value in images.image_mean]
        deviation = [value / images.rescale_factor for value in images.image_std]
        length = processor.image_seq_len
        # Each tile is an item of its own, so that a step encodes only the tiles that its chunk of the prompt reaches.
        for number, tile in enumerate(made["pixel_values"][0].to(torch.uint8)):
            values = tile.reshape(1, -1).clone()
            digest = hashlib.blake2b(values.numpy().tobytes(), digest_size=16).digest()
            own_places = places[number * length : (number + 1) * length]
            prompt.media.append(MediaItem("image", values, [1, *tile.shape[1:]], own_places, digest, mean, deviation))
