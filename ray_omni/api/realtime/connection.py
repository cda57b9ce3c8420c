"""What the parts of a realtime session share."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from ray_omni.api.realtime.backup import Backup
from ray_omni.api.realtime.conversation import Conversation
from ray_omni.api.realtime.items import Item, new_id
from ray_omni.api.realtime.line import Line
from ray_omni.api.realtime.schema import SessionSettings
from ray_omni.media.limits import Limits
from ray_omni.pipeline.control.service import Service

#: An event with one of these endings tells of a change that a resumed call must still have.
_SETTLING = (".done", ".updated", ".deleted", ".truncated", ".completed")


@dataclass
class Connection:
    line: Line
    request_id: str
    service: Service
    limits: Limits
    settings: SessionSettings
    conversation: Conversation
    #: It is None unless the client has asked for a call that it can resume.
    backup: Backup | None
    #: All end with the session.
    tasks: asyncio.TaskGroup = field(default_factory=asyncio.TaskGroup)

    async def send(self, type: str, **fields: Any) -> None:
        if self.backup and type.endswith(_SETTLING):
            await self.backup.save()
        await self.line.send({"type": type, "event_id": new_id("event"), **fields})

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
