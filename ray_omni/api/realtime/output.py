"""The items that a response adds, and the events that tell of each."""

from dataclasses import replace
from typing import Any

from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.items import CallItem, Item
from ray_omni.api.reply_fields import b64
from ray_omni.pipeline.protocol.events import ToolCallDelta
from ray_omni.pipeline.protocol.tools import ToolCall

#: Sound is sent in pieces of this size, since many clients refuse a message over 1 MiB.
_MAX_DELTA_BYTES = 48_000


class ResponseOutput:
    def __init__(self, connection: Connection, item: Item, response_id: str, index: int, recorded: bool) -> None:
        """With `recorded`, the item joins the conversation."""
        self.item = item
        self.item.status = "in_progress"
        self._connection = connection
        self._recorded = recorded
        self._place: dict[str, Any] = {"response_id": response_id, "output_index": index}

    async def open(self, after: Item | None) -> None:
        """Tell the client of the item. In the conversation it follows `after`, if that is still there."""
        connection = self._connection
        item = self.item
        await connection.send("response.output_item.added", **self._place, item=item.wire())
        if self._recorded:
            previous = after.id if after and after in connection.conversation.items else None
            await connection.announce_deleted(connection.conversation.add(item, previous))
            await connection.announce(item, "added")

    async def close(self, is_whole: bool) -> None:
        self.item.status = "completed" if is_whole else "incomplete"
        await self._send_ending()
        if self._recorded:
            await self._connection.announce(self.item, "done")

    async def _send_ending(self) -> None:
        await self._connection.send("response.output_item.done", **self._place, item=self.item.wire())

    async def _send(self, type: str, **fields: Any) -> None:
        await self._connection.send(f"response.{type}", **self._place, item_id=self.item.id, **fields)


class MessageOutput(ResponseOutput):
    def __init__(self, connection: Connection, speaks: bool, response_id: str, index: int, recorded: bool) -> None:
        super().__init__(connection, Item("assistant", [], []), response_id, index, recorded)
        self._speaks = speaks
        self.text = ""

    async def open(self, after: Item | None) -> None:
        await super().open(after)
        self.item.parts = [""]
        self.item.kinds = ["output_audio" if self._speaks else "output_text"]
        await self._send("content_part.added", content_index=0, part=self._part())

    async def add_text(self, text: str) -> None:
        self.text += text
        self.item.parts[0] = self.text
        kind = "output_audio_transcript" if self._speaks else "output_text"
        await self._send(f"{kind}.delta", content_index=0, delta=text)

    async def add_audio(self, data: bytes, seconds_so_far: float) -> None:
        self.item.seconds = seconds_so_far
        for start in range(0, len(data), _MAX_DELTA_BYTES):
            await self._send("output_audio.delta", content_index=0, delta=b64(data[start : start + _MAX_DELTA_BYTES]))

    async def _send_ending(self) -> None:
        if self._speaks:
            await self._send("output_audio.done", content_index=0)
            await self._send("output_audio_transcript.done", content_index=0, transcript=self.text)
        else:
            await self._send("output_text.done", content_index=0, text=self.text)
        await self._send("content_part.done", content_index=0, part=self._part())
        await super()._send_ending()

    def _part(self) -> dict[str, str]:
        return {"type": "audio", "transcript": self.text} if self._speaks else {"type": "text", "text": self.text}


class CallOutput(ResponseOutput):
    item: CallItem

    def __init__(
        self, connection: Connection, first: ToolCallDelta, response_id: str, index: int, recorded: bool
    ) -> None:
        item = CallItem.of(ToolCall(first.id, first.name, arguments=""))
        super().__init__(connection, item, response_id, index, recorded)

    async def add_arguments(self, text: str) -> None:
        call = self.item.call
        self.item.call = replace(call, arguments=call.arguments + text)
        await self._send("function_call_arguments.delta", call_id=call.id, delta=text)

    async def _send_ending(self) -> None:
        # Clients run a call on either event, whatever its status, and some mend arguments that were cut short.
        if self.item.status == "completed":
            call = self.item.call
            await self._send("function_call_arguments.done", call_id=call.id, name=call.name, arguments=call.arguments)
            await super()._send_ending()
