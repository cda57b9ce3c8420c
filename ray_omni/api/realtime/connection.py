"""What the parts of a realtime session share."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from ray_omni.api.realtime.conversation import Conversation
from ray_omni.api.realtime.items import Item, new_id
from ray_omni.api.realtime.schema import SessionSettings
from ray_omni.media.limits import Limits
from ray_omni.pipeline.control.service import Service


@dataclass
class Connection:
    socket: WebSocket
    service: Service
    limits: Limits
    settings: SessionSettings
    conversation: Conversation
    #: All end with the session.
    tasks: asyncio.TaskGroup = field(default_factory=asyncio.TaskGroup)

    @property
    def request_id(self) -> str:
        return self.socket.state.request_id

    async def send(self, type: str, **fields: Any) -> None:
        # If the client is gone, the session learns that from its next receive, and stops everything.
        with suppress(WebSocketDisconnect, RuntimeError):
            await self.socket.send_json({"type": type, "event_id": new_id("event"), **fields})

    async def announce(self, item: Item, step: str) -> None:
        previous = self.conversation.before(item)
        await self.send(f"conversation.item.{step}", item=item.wire(), previous_item_id=previous)

    async def announce_deleted(self, items: list[Item]) -> None:
        for item in items:
            await self.send("conversation.item.deleted", item_id=item.id)

    async def add(self, item: Item, after: str | None = None) -> None:
        await self.announce_deleted(self.conversation.add(item, after))
        await self.announce(item, "added")
        await self.announce(item, "done")
