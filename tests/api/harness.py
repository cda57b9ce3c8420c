"""A real HTTP server on loopback, and a service whose answers the test writes."""

import asyncio
import base64
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx
import numpy as np
import openai
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from ray_omni.api import create_app
from ray_omni.api.server import HttpServer
from ray_omni.common.errors import BadRequest, ContextOverflow
from ray_omni.config import parse_config
from ray_omni.media.items import Audio
from ray_omni.pipeline.control.admission import Admission
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.events import AudioDelta, CodesDelta, Done, Started, TextDelta
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, TranscriptSegment
from ray_omni.pipeline.settings import Flow
from tests.media.files import tone

RATE = 22_050
WORDS = ["One", " twö", "", " 三\u2028", " four."]
TEXT = "".join(WORDS)
SPEECH = tone(1, RATE)
STAGES = {
    "thinker": {"start_s": 0, "first_output_s": 0.01, "end_s": 0.02, "busy_s": 0.01},
    "talker": {"start_s": 0, "end_s": 0.03, "busy_s": 0.01},
}
_SERVER_EVENT = TypeAdapter(RealtimeServerEvent)


class Scripted:
    """Answers WORDS and SPEECH. A prompt has one token per word or media part."""

    def __init__(self, context=1000, inputs=("audio", "image", "video"), abilities=("chat", "speech", "transcription")):
        voices = ("Ethan", "Nova") if "speech" in abilities else ()
        self.info = ModelInfo("scripted", frozenset(abilities), frozenset(inputs), voices, RATE, 1000)
        #: The replica's, which may be less than the model's.
        self.context = context
        self.admission = Admission(Flow())
        self.requests, self.transcribed, self.missing = [], [], []
        #: The requests with which a realtime session only fills the prefix cache, and an obstacle for their answers.
        self.prefills, self.during_prefill = [], None
        self.running = self.steps = 0
        self.repeats = 1
        #: Answers to give first, in place of WORDS. Each is a list of events, and of obstacles as below.
        self.answers = []
        #: An exception to raise, or an asyncio.Event to wait for, before `Started` or after two words.
        self.before = self.midway = self.before_hearing = None

    def with_listener(self):
        self.info = replace(self.info, reads_transcripts=True)
        return self

    def stream(self, request):
        is_prefill = request.thinker.max_tokens == 1 and request.messages[-1].parts[-1] == "Hello."
        return self._prefill(request) if is_prefill else self._answer(request)

    def _count(self, request):
        parts = [part for message in request.messages for part in message.parts]
        tokens = sum(len(part.split()) if isinstance(part, str) else 1 for part in parts)
        if tokens >= self.context:
            raise ContextOverflow("The prompt is too long.", "messages")
        return tokens

    async def _prefill(self, request):
        self.prefills.append(request)
        tokens = self._count(request)
        yield Started("id", tokens, [], self.context - tokens)
        await self._meet(self.during_prefill)
        yield TextDelta("", [0])

    async def _answer(self, request):
        self.requests.append(request)
        self.running += 1
        answer = self.answers[0] if self.answers else None
        try:
            await self._meet(self.before)
            parts = [part for message in request.messages for part in message.parts]
            tokens = self._count(request)
            if request.voice and request.voice.title() not in self.info.voices:
                raise BadRequest("voice must be Ethan or Nova.", "voice")
            transcripts = ["heard" for p in parts if isinstance(p, Audio) and self.info.reads_transcripts]
            yield Started("id", tokens, transcripts, self.context - tokens)
            if answer:
                self.answers.remove(answer)  # Only now, since a request may be dropped at its start.
                for step in answer:
                    if isinstance(step, Exception | asyncio.Event):
                        await self._meet(step)
                    else:
                        yield step
                return
            words = WORDS[: request.thinker.max_tokens] * self.repeats
            for index, word in enumerate(words):
                self.steps += 1
                await self._meet(self.midway if index == 2 else None)
                yield TextDelta(word, [index])
                if request.speak:
                    yield AudioDelta(np.split(SPEECH, 5)[index % 5], RATE)
                if request.return_codes:
                    yield CodesDelta([[index, 7]])
            yield Done("length" if len(words) < len(WORDS) else "stop", tokens, len(words), {"stages": STAGES})
        finally:
            await asyncio.sleep(0.001)  # A real abort waits too, and must not be cut short.
            self.running -= 1

    async def _meet(self, obstacle):
        if isinstance(obstacle, Exception):
            raise obstacle
        await (obstacle.wait() if obstacle else asyncio.sleep(0))

    async def listen(self, request):
        self.transcribed.append(request)
        await self._meet(self.before_hearing)
        yield Started("id", 0, [])
        for delta in self.heard(request):
            yield delta
        yield Done("stop", 0, 1, {"stages": {"listener": {"start_s": 0, "end_s": 0.01, "busy_s": 0.01}}})

    def heard(self, request):
        return [TranscriptDelta(" transcribed", [1], "en", [TranscriptSegment(" transcribed", 0, 1)])]

    async def status(self):
        return {"stages": {"thinker": {"replicas": [{"in_flight": self.running}]}}}

    async def missing_stages(self):
        return self.missing


class Api:
    """The SDK and a plain HTTP client, for one server."""

    def __init__(self, url, model, key="unused"):
        self.url, self.model = url, model
        self.http = httpx.AsyncClient(base_url=url, timeout=120, verify=False)  # Loading roots is slow.
        self.sdk = openai.AsyncOpenAI(
            base_url=f"{url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(verify=False),
            _strict_response_validation=True,
        )

    async def aclose(self):
        await self.http.aclose()
        await self.sdk.close()

    async def chat(self, content="Hi", **fields):
        fields.setdefault("messages", [{"role": "user", "content": content}])
        return await self.http.post("/v1/chat/completions", json=fields)

    async def in_flight(self):
        stages = (await self.http.get("/v1/status")).json()["stages"]
        return sum(replica["in_flight"] for stage in stages.values() for replica in stage["replicas"])

    async def until_idle(self):
        async with asyncio.timeout(20):
            while await self.in_flight():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    @asynccontextmanager
    async def realtime(self, **session):
        async with self.sdk.realtime.connect(model=self.model) as connection:
            call = Call(connection)
            await call.until("session.created")
            await connection.session.update(session={"type": "realtime", **session})
            await call.until("session.updated")
            yield call


class Call:
    """A realtime connection. Every event is checked against the SDK's types, and kept."""

    def __init__(self, connection):
        self.sdk, self.events = connection, []

    async def until(self, type):
        async with asyncio.timeout(120):
            while True:
                event = _SERVER_EVENT.validate_json(await self.sdk.recv_bytes())
                self.events.append(event)
                if event.type == type:
                    return event
                assert event.type != "error", event.error

    def seen(self, type):
        return [event for event in self.events if event.type == type]

    def sound(self, response_id):
        deltas = self.seen("response.output_audio.delta")
        return b"".join(base64.b64decode(event.delta) for event in deltas if event.response_id == response_id)

    async def type(self, text, role="user"):
        content = [{"type": "input_text", "text": text}]
        await self.sdk.conversation.item.create(item={"type": "message", "role": role, "content": content})
        return (await self.until("conversation.item.done")).item

    async def say(self, data, size=4_801):
        for start in range(0, len(data), size):  # An odd size splits samples between messages.
            await self.sdk.input_audio_buffer.append(audio=b64(data[start : start + size]))

    async def answer(self, **options):
        await self.sdk.response.create(response=options)
        return (await self.until("response.done")).response


@asynccontextmanager
async def serving(service, key="unused", call_store=None, **config):
    config = parse_config({"model": service.info.name, "turn_model": None, **config})
    service.info = config.named(service.info)
    if isinstance(service, Scripted) and "flow" in config.model_fields_set:
        service.admission = Admission(config.flow)
    server = HttpServer(create_app(service, config, call_store=call_store), config.flow)
    listener = socket.create_server(("127.0.0.1", 0))
    api = Api(f"http://127.0.0.1:{listener.getsockname()[1]}", service.info.name, key)
    api.server = server
    await server.start(listener)
    try:
        yield api
    finally:
        await api.aclose()
        server.stop_accepting()
        async with asyncio.timeout(20):  # No route may outlive its client.
            await asyncio.gather(*server.requests)


@asynccontextmanager
async def serving_rig(rig):
    """Serve a real pipeline, whose stages run on threads meanwhile."""
    rig.start()
    try:
        async with serving(rig) as api:
            yield api
    finally:
        rig.stop()


async def eventually(holds):
    async with asyncio.timeout(10):
        while not holds():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def b64(data):
    return base64.b64encode(data).decode()


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": b64(data), "format": "wav"}}


def url_part(kind, source):
    url = source if isinstance(source, str) else f"data:application/octet-stream;base64,{b64(source)}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def events(response):
    lines = [line for line in response.text.splitlines() if line and not line.startswith("event: ")]
    lines = [line.removeprefix("data: ") for line in lines]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
