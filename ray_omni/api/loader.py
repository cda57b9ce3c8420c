"""Reads the media of one request, off the event loop and within one budget."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from ray_omni.common.blame import blaming
from ray_omni.common.errors import BadRequest
from ray_omni.media.decode import decode
from ray_omni.media.fetch import fetch, is_remote
from ray_omni.media.items import Audio, Image, Video
from ray_omni.media.limits import Limits
from ray_omni.media.processes import run_in_process
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.request import Message, decoded_bytes
from ray_omni.schemas.messages import ChatMessage, MediaFile, media_files, to_messages


class Loader:
    def __init__(
        self, service: Service, limits: Limits, *, sound_in_video: bool = False, takes: Collection[str] = ()
    ) -> None:
        """`takes` names the kinds of media to accept, if they are not the model's inputs."""
        self._takes = takes or service.info.inputs
        self._info = service.info
        self._admission = service.admission
        #: The limits, less what this request has used of those that cover a whole request.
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
            # URLs are fetched before the request takes its turn to decode, since a slow host would hold that turn.
            sources = [await self._fetch(file) for file in files]
            await self._admission.begin_preparing(ticket)
            for file, source in zip(files, sources, strict=True):
                job = partial(decode, file.kind, source, self._left, self._info.video_fps, self._sound_in_video)
                with blaming(file.param):
                    part = await run_in_process(job)
                parts.append(part)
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


async def load_messages(given: Mapping[str, ChatMessage], loader: Loader) -> list[Message]:
    """`given` has each message under its place in the body, such as "messages[0]"."""
    return to_messages(given, await loader.load(media_files(given)))
