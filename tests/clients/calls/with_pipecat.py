"""The example agent, with the caller in place of a sound card."""

import asyncio
import os
import runpy
import sys
from functools import partial
from pathlib import Path

from caller import IS_FORCED, errors, run
from loguru import logger
from pipecat.frames.frames import InputAudioRawFrame, InterruptionFrame, LLMFullResponseEndFrame
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import BaseTransport, TransportParams
from pipecat.workers.runner import WorkerRunner

make_agent = runpy.run_path(str(Path(__file__).parents[3] / "examples/pipecat_agent.py"))["make_agent"]
logger.remove()
logger.add(sys.stderr, level=os.environ.get("LOGURU_LEVEL", "WARNING"))
logger.add(lambda message: errors.append(str(message)), level="ERROR")
PARAMS = TransportParams(audio_in_enabled=True, audio_out_enabled=True, audio_out_end_silence_secs=0)


class Microphone(BaseInputTransport):
    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)
        self.listening = asyncio.create_task(self._listen())

    async def _listen(self):
        while True:
            await self.push_audio_frame(InputAudioRawFrame(await self.caller.microphone(), self.caller.rate, 1))


class Loudspeaker(BaseOutputTransport):
    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        self.on_sound()
        self.caller.play(frame.audio)
        await self.caller.may_play.wait()
        return True

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, InterruptionFrame):
            self.caller.stop_playing(interrupted=True)

    async def push_frame(self, frame, *direction):
        await super().push_frame(frame, *direction)
        if isinstance(frame, LLMFullResponseEndFrame):  # It comes through once the sound before it has played.
            self.caller.stop_playing(interrupted=False)


class Line(BaseTransport):
    def __init__(self, caller):
        super().__init__()
        self._ends = Microphone(PARAMS), Loudspeaker(PARAMS)
        for end in self._ends:
            end.caller = caller

    def input(self):
        return self._ends[0]

    def output(self):
        return self._ends[1]


async def call(caller, realtime):
    line = Line(caller)
    worker, context = make_agent(line, os.environ["OPENAI_BASE_URL"], realtime, force_tool=IS_FORCED)

    def texts(role):
        return [m["content"] for m in context.get_messages() if m.get("role") == role and m.get("content")]

    def note_result():
        if "tool" not in caller.events and any("It is" in result for result in texts("tool")):
            caller.note("tool")

    line.output().on_sound = note_result
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    try:
        await caller.converse(agent_opens=True)
        line.input().listening.cancel()
        await worker.stop_when_done()
        await running
    finally:
        caller.heard, caller.said = texts("user")[1:], texts("assistant")


run(16_000, realtime=partial(call, realtime=True), pipeline=partial(call, realtime=False))
