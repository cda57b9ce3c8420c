"""A realtime call over a plain WebSocket, for what OpenAI's SDK cannot ask or does not show."""

import asyncio
import json
from contextlib import asynccontextmanager

import websockets


class RawCall:
    def __init__(self, socket):
        self.socket = socket
        self.events = []

    async def send(self, type, **fields):
        await self.socket.send(json.dumps({"type": type, **fields}))

    async def until(self, *types):
        async with asyncio.timeout(120):
            while True:
                event = json.loads(await self.socket.recv())
                self.events.append(event)
                if event["type"] in types:
                    return event
                assert event["type"] != "error", event

    async def update(self, **session):
        await self.send("session.update", session=session)
        return (await self.until("session.updated"))["session"]

    async def add(self, **item):
        await self.send("conversation.item.create", item=item)
        return (await self.until("conversation.item.done"))["item"]

    async def type(self, text):
        return await self.add(role="user", content=[{"type": "input_text", "text": text}])

    async def answer(self, **options):
        await self.send("response.create", response=options)
        return (await self.until("response.done"))["response"]

    def drop(self):
        """Lose the connection, as a failing network would."""
        self.socket.transport.abort()


def open_socket(url, query="", key=None, origin=None):
    """The key goes in a subprotocol, as a browser sends it."""
    protocols = ["realtime", f"openai-insecure-api-key.{key}"] if key else None
    address = f"{url.replace('http', 'ws')}/v1/realtime?{query}"
    return websockets.connect(address, subprotocols=protocols, origin=origin, open_timeout=120, proxy=None)


@asynccontextmanager
async def raw_call(url, query="", **options):
    """The call has its `created` event."""
    async with open_socket(url, query, **options) as socket:
        call = RawCall(socket)
        call.created = await call.until("session.created")
        yield call


async def handshake_refusal(url, query="", **options):
    """The status and the error with which a call is refused."""
    try:
        async with open_socket(url, query, **options):
            raise AssertionError("The call was accepted.")
    except websockets.InvalidStatus as refused:
        return refused.response.status_code, json.loads(refused.response.body)["error"]
