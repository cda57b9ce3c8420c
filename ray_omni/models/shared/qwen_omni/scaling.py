"""Scales images and videos down to a number of tokens."""

import math
from typing import Any

from ray_omni.media.items import Video

#: Below this many tokens for each moment of a video, its frames are thinned out and not shrunk further.
_LEAST_TOKENS_PER_MOMENT = 64

#: A processor's `size`: the least and the most pixels in a picture.
Size = dict[str, int]


class Scaling:
    def __init__(self, processor: Any, image_tokens: int, video_tokens: int) -> None:
        images = processor.image_processor
        self._token_pixels = (images.patch_size * images.merge_size) ** 2
        #: How many frames make one moment, which is one patch in time.
        self._moment = processor.video_processor.temporal_patch_size
        self._video_size = processor.videos_kwargs["size"]
        self._video_tokens = video_tokens
        self.image_size = self._within(images.size, image_tokens)

    def fit_video(self, video: Video) -> tuple[Video, Size]:
        most_moments = max(self._video_tokens // _LEAST_TOKENS_PER_MOMENT, 1)
        stride = math.ceil(len(video.frames) / (most_moments * self._moment))
        if stride > 1:
            video = Video(video.frames[::stride], video.fps / stride, video.sound)
        moments = math.ceil(len(video.frames) / self._moment)
        return video, self._within(self._video_size, self._video_tokens // moments)

    def _within(self, size: Any, tokens: int) -> Size:
        least = size["shortest_edge"]
        most = min(size["longest_edge"], tokens * self._token_pixels)
        # A small picture's sides are rounded up, which must not take it past the most.
        return {"shortest_edge": min(least, most // 2), "longest_edge": most}
