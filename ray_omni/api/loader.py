"""Reads the media of one request, off the event loop and within one budget."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from ray_omni.api.errors import blaming
from ray_omni.media.decode import decode
from ray_omni.media.fetch import fetch, is_remote
from ray_omni.media.limits import Limits
from ray_omni.media.processes import run_in_process
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.request import Audio, Image, Video, decoded_bytes


class MediaFile(NamedTuple):
    kind: str
    #: Its bytes, base64 or a URL.
    source: str | bytes
    param: str


class Loader:
    def __init__(
        self, service: Service, limits: Limits, *, sound_in_video: bool = False, takes: Collection[str] = ()
    ) -> None:
        """`takes` names the kinds of media to accept, if they are not the model's inputs."""
        self._takes = takes or service.info.inputs
        self._info, self._admission = service.info, service.admission
        self._left = limits
        self._sound_in_video = sound_in_video
        self._count = 0

    def count(self, kind: str, param: str) -> None:
        """Refuse a part of a kind that the model does not take, or one part too many."""
        self._count += 1
        with blaming(param):
            if kind not in self._takes:
                takes = ", ".join(["text", *sorted(self._takes)])
                raise BadRequest(f"This model does not take {kind} input. It takes: {takes}.")
            if self._count > self._left.max_items:
                raise BadRequest(f"There are over {self._left.max_items} media parts (limits.max_items).")

    async def load(self, files: Sequence[MediaFile]) -> list[Audio | Image | Video]:
        if not files:
            return []
        for file in files:
            self.count(file.kind, file.param)
        parts = []
        with self._admission.admit() as ticket:
            # Before the request takes its turn, which a slow host would hold.
            sources = [await self._fetch(file) for file in files]
            await self._admission.begin_preparing(ticket)
            for file, source in zip(files, sources, strict=True):
                job = partial(decode, file.kind, source, self._left, self._info.video_fps, self._sound_in_video)
                with blaming(file.param):
                    parts.append(part := await run_in_process(job))
                self._spend("max_decoded_bytes", decoded_bytes(part))
                ticket.media_bytes += decoded_bytes(part)
        return parts

    async def _fetch(self, file: MediaFile) -> str | bytes:
        if not (isinstance(file.source, str) and is_remote(file.source)):
            return file.source
        with blaming(file.param):
            data = await fetch(file.source, self._left)
        self._spend("max_fetch_bytes", len(data))
        return data

    def _spend(self, limit: str, amount: int) -> None:
        self._left = self._left.model_copy(update={limit: getattr(self._left, limit) - amount})
