"""Reads the media of one request, off the event loop and within one budget."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from ray_omni.api.errors import blaming
from ray_omni.media.decode import decode_audio, decode_image, decode_video, decoded_bytes
from ray_omni.media.fetch import fetch, is_remote, read_inline
from ray_omni.media.limits import Limits
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.request import Audio, Image, Video

# Apart from the default pool, so that long decodes do not hold up the encoding of running answers.
_DECODERS = ThreadPoolExecutor(4, thread_name_prefix="decode")


class Loader:
    def __init__(self, info: ModelInfo, limits: Limits, *, sound_in_video: bool = False) -> None:
        self._info = info
        self._left = limits
        self._sound_in_video = sound_in_video
        self._count = 0

    def admit(self, kind: str, param: str) -> None:
        """Call this for every part before loading any: these refusals cost nothing."""
        self._count += 1
        with blaming(param):
            if kind not in self._info.inputs:
                takes = ", ".join(["text", *sorted(self._info.inputs)])
                raise BadRequest(f"This model does not take {kind} input. It takes: {takes}.")
            if self._count > self._left.max_items:
                raise BadRequest(f"There are over {self._left.max_items} media parts (limits.max_items).")

    async def load(self, kind: str, source: str | bytes, param: str) -> Audio | Image | Video:
        """`source` is a file's bytes, base64 or a URL."""
        with blaming(param):
            if isinstance(source, str) and is_remote(source):
                source = await fetch(source, self._left)
                self._spend("max_fetch_bytes", len(source))
            part = await asyncio.get_running_loop().run_in_executor(_DECODERS, self._decode, kind, source)
        self._spend("max_decoded_bytes", decoded_bytes(part))
        return part

    def _decode(self, kind: str, source: str | bytes) -> Audio | Image | Video:
        data = read_inline(source) if isinstance(source, str) else source
        if kind == "video":
            return decode_video(data, self._left, self._info.video_fps, sound=self._sound_in_video)
        return decode_audio(data, self._left) if kind == "audio" else decode_image(data, self._left)

    def _spend(self, limit: str, amount: int) -> None:
        self._left = self._left.model_copy(update={limit: getattr(self._left, limit) - amount})
