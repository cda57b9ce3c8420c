"""A LiveKit session, with the caller in place of a room. The plugin's models read OPENAI_BASE_URL."""

import time

from caller import FRAME_S, INSTRUCTIONS, IS_FORCED, RESULT, errors, run
from livekit import rtc
from livekit.agents import Agent, AgentSession, APIConnectOptions, function_tool
from livekit.agents.utils import http_context
from livekit.agents.voice import io
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins import openai

#: By default it waits 10 s for each service, which a busy test machine can miss.
WAITS = SessionConnectOptions(*3 * [APIConnectOptions(timeout=120)])


class Microphone(io.AudioInput):
    def __init__(self, caller):
        super().__init__(label="caller")
        self._caller = caller

    async def __anext__(self):
        rate = self._caller.rate
        return rtc.AudioFrame(await self._caller.microphone(), rate, 1, round(rate * FRAME_S))


class Loudspeaker(io.AudioOutput):
    def __init__(self, caller):
        super().__init__(label="caller", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=24_000)
        self._caller, self._seconds = caller, 0

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self._seconds:
            self.on_playback_started(created_at=time.time())
        self._seconds += frame.duration
        self._caller.play(bytes(frame.data))

    def flush(self):
        super().flush()
        if self._caller.may_play.is_set():
            self._finish(self._seconds, interrupted=False)

    def clear_buffer(self):
        self._finish(self._seconds / 2, interrupted=True)

    def _finish(self, position, interrupted):
        if self._seconds:
            self._seconds = 0
            self.on_playback_finished(playback_position=position, interrupted=interrupted)
            self._caller.stop_playing(interrupted)


async def call(caller, **models):
    @function_tool
    async def get_time():
        """The time of day."""
        caller.note("tool")
        if IS_FORCED:
            await agent.update_tools([])
        return RESULT

    # Offered the tool again, the default model would call it again.
    steps = {"max_tool_steps": 0} if IS_FORCED else {}
    async with http_context.open(), AgentSession(**models, **steps, conn_options=WAITS) as session:
        session.input.audio, session.output.audio = Microphone(caller), Loudspeaker(caller)
        session.on("error", lambda event: errors.append(repr(event.error)))
        try:
            await session.start(agent := Agent(instructions=INSTRUCTIONS, tools=[get_time]))
            if IS_FORCED:
                forced = {"type": "function", "function": {"name": "get_time"}}
                session.generate_reply(user_input="What time is it?", tool_choice=forced)
            await caller.converse(agent_opens=IS_FORCED)
            await session.drain()
        finally:
            messages = [item for item in session.history.items if item.type == "message"]
            caller.heard = [message.text_content for message in messages if message.role == "user"][IS_FORCED:]
            caller.said = [message.text_content for message in messages if message.role == "assistant"]


run(
    24_000,
    realtime=lambda caller: call(caller, llm=openai.realtime.RealtimeModel()),
    pipeline=lambda caller: call(caller, stt=openai.STT(), llm=openai.LLM(), tts=openai.TTS()),
)
