"""/v1/audio/speech/stream: text in pieces over a WebSocket, with vLLM-Omni's messages."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status

from ray_omni.api.abilities import check_route
from ray_omni.api.errors import describe
from ray_omni.api.idle import IdleWatch
from ray_omni.api.reply_fields import left_out_field
from ray_omni.api.speech import ReadAloud
from ray_omni.api.speech_request import SpeechFields, SpeechFormat
from ray_omni.common.errors import BadRequest, TooLarge, quoted
from ray_omni.config import Config
from ray_omni.media.limits import Limits
from ray_omni.pipeline.control.admission import shutting_down
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.request import Request
from ray_omni.schemas.body import Body, load_json, parse
from ray_omni.text.markdown import VisibleText, escape
from ray_omni.text.markdown.code_notice import notice_in
from ray_omni.text.scripts import base_language
from ray_omni.text.sentences import Ending, Sentences

#: Past this many sentences and ends that wait their turn, no more messages are read.
_MOST_WAITING = 4096
_GRANULARITIES = {"sentence": Ending.SENTENCE, "clause": Ending.CLAUSE}


class StreamConfig(SpeechFields):
    unsupported: ClassVar = SpeechFields.unsupported | {"word_timestamps": (False,)}

    response_format: SpeechFormat = "wav"
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"


class _InputText(Body):
    text: str = ""


@dataclass
class _Sentence:
    """What lies between an `audio.start` and its `audio.done`."""

    place: dict[str, int]
    text: str
    #: The rest of the text, for a sentence that is spoken while its text comes. A None ends it.
    pieces: asyncio.Queue[str | None] | None = None
    #: Whether the text is what its Markdown shows, rather than the Markdown itself.
    is_visible: bool = False
    #: Its share of the text that is still to be spoken.
    size: int = field(init=False)
    is_over: bool = False

    def __post_init__(self) -> None:
        self.size = len(self.text)


class _Splitter:
    """Cuts one utterance into sentences or clauses. Markup can span several, so it is read before the text is cut."""

    def __init__(self, least: Ending, config: StreamConfig) -> None:
        self._markdown = VisibleText(None if config.read_code else notice_in(base_language(config.language or "en")))
        self._sentences = Sentences(least)
        #: How many characters have come since the last cut.
        self.waiting = 0

    def add(self, text: str) -> list[str]:
        pieces = self._sentences.add(self._markdown.add(text))
        self.waiting += len(text)
        if pieces:
            self.waiting = max(len(text) - sum(map(len, pieces)), 0)
        return pieces

    def end(self) -> list[str]:
        return self._sentences.add(self._markdown.end(), has_ended=True)


def routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/audio/speech/stream")
    async def speech_stream(socket: WebSocket) -> None:
        check_route("speech", service.info)
        await socket.accept()
        await _SpeechSession(socket, service, config.limits, IdleWatch(config.flow.idle_timeout_s)).run()

    return router


class _SpeechSession:
    """One task reads messages, so that text and a disconnect are seen while another speaks."""

    def __init__(self, socket: WebSocket, service: Service, limits: Limits, idle: IdleWatch) -> None:
        self._idle = idle
        self._socket = socket
        self._service = service
        self._limits = limits
        self._config: StreamConfig | None = None
        self._fields: dict[str, Any] = {}
        #: Sentences to speak, and messages to send after them.
        self._outgoing: asyncio.Queue[_Sentence | dict[str, Any]] = asyncio.Queue(_MOST_WAITING)
        #: How many utterances have ended.
        self._utterances = 0
        #: How many sentences the current utterance has had.
        self._sentences = 0
        #: How many characters are queued and not yet spoken.
        self._unspoken = 0
        #: An utterance waits in the buffer for its end, or is being cut by the splitter, or is being spoken live.
        self._buffer = ""
        self._splitter: _Splitter | None = None
        self._live: _Sentence | None = None
        self._is_gone = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            duties = (self._read, self._speak_in_turn, self._end_with_server, self._end_when_idle)
            tasks = [group.create_task(duty()) for duty in duties]
            await self._is_gone.wait()
            for task in tasks:
                task.cancel()

    async def _read(self) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            self._idle.touch()
            await self._handle(message.get("bytes") or (message.get("text") or "").encode())
        self._is_gone.set()

    async def _end_with_server(self) -> None:
        await self._service.admission.closed.wait()
        await self._send_error(shutting_down())
        await self._close(status.WS_1012_SERVICE_RESTART)

    async def _end_when_idle(self) -> None:
        await self._send_error(await self._idle.expired())
        await self._close(status.WS_1001_GOING_AWAY)

    async def _handle(self, data: bytes) -> None:
        try:
            if len(data) > (most := self._limits.max_body_bytes):
                raise TooLarge(f"The message is over {most:,} bytes (limits.max_body_bytes).")
            message = load_json(data)
            kind = message.get("type") if isinstance(message, dict) else None
            if kind == "session.config":
                await self._configure(parse(StreamConfig, message))
            elif kind == "session.close":
                await self._end_live()
                await self._outgoing.join()
                await self._close(status.WS_1000_NORMAL_CLOSURE)
            elif not self._config:
                raise BadRequest("The first message must be session.config.", "type")
            elif kind == "input.text":
                await self._add(parse(_InputText, message).text, self._config)
            elif kind == "input.done":
                await self._flush()
            else:
                raise BadRequest(f"Unknown message type {quoted(str(kind))}.", "type")
        except Exception as error:
            await self._send_error(error)
            if not self._config:
                await self._close(status.WS_1008_POLICY_VIOLATION)

    async def _configure(self, config: StreamConfig) -> None:
        if self._buffer.strip() or self._splitter or self._sentences:
            raise BadRequest("session.config cannot change within an utterance. Send input.done first.", "type")
        await self._outgoing.join()
        fields = await config.request_fields(self._service, self._limits)
        self._service.info.voice_for(Request(say=".", **fields))  # Refused now, and not at each sentence.
        self._config = config
        self._fields = fields

    async def _add(self, text: str, config: StreamConfig) -> None:
        waiting = self._splitter.waiting if self._splitter else len(self._buffer)
        if self._unspoken + waiting + len(text) > (most := self._limits.max_speech_characters):
            message = f"This text was dropped, since over {most:,} characters would be waiting"
            raise BadRequest(f"{message} (limits.max_speech_characters).", "text")
        if live := self._live:
            if text and live.pieces and not live.is_over:
                live.size = live.size + len(text)
                self._unspoken = self._unspoken + len(text)
                live.pieces.put_nowait(text)
            return
        self._buffer += text
        if not (self._splitter or text.strip()):
            return
        if least := _GRANULARITIES.get(config.split_granularity):
            self._splitter = self._splitter or _Splitter(least, config)
            pieces = await asyncio.to_thread(self._splitter.add, self._buffer)
            self._buffer = ""
            await self._queue_visible(pieces)
        elif config.stream_audio and "more" in self._service.info.speech_options:
            self._live = await self._queue(self._buffer, asyncio.Queue())
            self._buffer = ""

    async def _flush(self) -> None:
        text = self._buffer.strip()
        self._buffer = ""
        await self._end_live()
        await self._queue(text)
        if self._splitter:
            await self._queue_visible(await asyncio.to_thread(self._splitter.end))
            self._splitter = None
        done = {"type": "session.done", "utterance_index": self._utterances, "total_sentences": self._sentences}
        self._utterances = self._utterances + 1
        self._sentences = 0
        await self._outgoing.put(done)

    async def _end_live(self) -> None:
        live = self._live
        self._live = None
        if live and live.pieces:
            await live.pieces.put(None)

    async def _queue_visible(self, texts: list[str]) -> None:
        for text in texts:
            await self._queue(text, is_visible=True)

    async def _queue(
        self, text: str, pieces: asyncio.Queue[str | None] | None = None, is_visible: bool = False
    ) -> _Sentence | None:
        if not text:
            return None
        place = {"utterance_index": self._utterances, "sentence_index": self._sentences}
        sentence = _Sentence(place, text, pieces, is_visible)
        self._sentences = self._sentences + 1
        self._unspoken = self._unspoken + sentence.size
        await self._outgoing.put(sentence)
        return sentence

    async def _speak_in_turn(self) -> None:
        while True:
            turn = await self._outgoing.get()
            if isinstance(turn, _Sentence):
                await self._speak(turn)
            else:
                await self._send(turn)
            self._outgoing.task_done()

    async def _speak(self, sentence: _Sentence) -> None:
        config = self._config
        place = sentence.place
        sent = 0
        ending: dict[str, Any] = {"error": False}
        assert config
        markdown = escape(sentence.text) if sentence.is_visible else sentence.text
        request = Request(say=markdown, request_id=self._socket.state.request_id, **self._fields)
        encoder = config.encoder(self._service.info.sample_rate, whole=not config.stream_audio)
        reading = ReadAloud(self._service, request, encoder, _each(sentence.pieces) if sentence.pieces else None)
        form = {"format": config.response_format, "sample_rate": encoder.rate}
        await self._send({"type": "audio.start", **place, "sentence_text": sentence.text, **form})
        try:
            async with aclosing(reading.pieces()) as pieces:
                async for data in pieces:
                    await self._send(data)
                    sent += len(data)
            ending |= {"finish_reason": reading.done.finish_reason} | left_out_field(reading.left_out)
        except Exception as error:
            ending["error"] = True
            advice = {"partial_audio": True, "action": "discard"} if sent else {}
            await self._send_error(error, **advice)
        sentence.is_over = True
        self._unspoken = self._unspoken - sentence.size
        await self._send({"type": "audio.done", **place, "total_bytes": sent, **ending})

    async def _send_error(self, error: Exception, **more: Any) -> None:
        await self._send(describe(error, self._socket.state.request_id) | {"type": "error", **more})

    async def _send(self, message: bytes | dict[str, Any]) -> None:
        self._idle.touch()
        try:
            if isinstance(message, bytes):
                await self._socket.send_bytes(message)
            else:
                await self._socket.send_json(message)
        except (WebSocketDisconnect, RuntimeError):
            await self._hang_up()

    async def _close(self, code: int) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.close(code)
        await self._hang_up()

    async def _hang_up(self) -> None:
        """End the session, and wait to be cancelled. If this raised instead, the cancel could cut short an abort."""
        self._is_gone.set()
        await asyncio.Future()


async def _each(pieces: asyncio.Queue[str | None]) -> AsyncIterator[str]:
    while (piece := await pieces.get()) is not None:
        yield piece
