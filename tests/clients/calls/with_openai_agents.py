"""OpenAI's Agents SDK. All but its realtime runner read OPENAI_BASE_URL."""

import asyncio
import os

import numpy as np
from agents import Agent, function_tool
from agents.realtime import RealtimeAgent, RealtimeRunner
from agents.realtime.model_inputs import RealtimeModelSendSessionUpdate
from agents.voice import (
    OpenAIVoiceModelProvider,
    SingleAgentVoiceWorkflow,
    StreamedAudioInput,
    TTSModelSettings,
    VoicePipeline,
)
from caller import INSTRUCTIONS, IS_FORCED, RESULT, errors, run


def clock(caller, stop_forcing):
    @function_tool
    async def get_time() -> str:
        """The time of day."""
        caller.note("tool")
        if IS_FORCED:
            await stop_forcing()
        return RESULT

    return get_time


async def beside(conversation, *duties):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(duty) for duty in duties]
        await conversation
        for task in tasks:
            task.cancel()


async def realtime(caller):
    async def stop_forcing():
        await session.model.send_event(RealtimeModelSendSessionUpdate({"tool_choice": "none"}))

    async def speak():
        while True:
            await session.send_audio(await caller.microphone())

    async def listen():
        async for event in session:
            if event.type == "audio":
                caller.play(event.audio.data)
            elif event.type == "audio_interrupted":
                caller.stop_playing(interrupted=True)
            elif event.type == "agent_end" and caller.may_play.is_set():
                caller.stop_playing(interrupted=False)
            elif event.type == "error":
                errors.append(repr(event.error))
            elif event.type == "history_updated":
                messages = [item for item in event.history if item.type == "message" and item.content]
                caller.heard = [item.content[0].transcript for item in messages if item.role == "user"]
                caller.said = [item.content[0].transcript for item in messages if item.role == "assistant"]

    agent = RealtimeAgent("Assistant", instructions=INSTRUCTIONS, tools=[clock(caller, stop_forcing)])
    url = f"{os.environ['OPENAI_BASE_URL'].replace('http', 'ws', 1)}/realtime"
    forcing = {"tool_choice": "required", "parallel_tool_calls": False} if IS_FORCED else {}
    config = {"url": url, "initial_model_settings": forcing}
    async with await RealtimeRunner(agent).run(model_config=config) as session:
        await beside(caller.converse(), speak(), listen())


async def pipeline(caller):
    """It leaves interruptions to the application, which stops playing when the next answer begins."""

    async def stop_forcing():
        agent.model_settings.tool_choice = "none"

    class Workflow(SingleAgentVoiceWorkflow):
        async def run(self, transcription):
            caller.heard.append(transcription)
            caller.said.append("")
            async for text in super().run(transcription):
                caller.said[-1] += text
                yield text

    async def speak():
        while True:
            await microphone.add_audio(np.frombuffer(await caller.microphone(), np.int16))

    async def listen():
        async for event in result.stream():
            if event.type == "voice_stream_event_audio":
                caller.play(event.data.tobytes())
            elif event.type == "voice_stream_event_error":
                errors.append(repr(event.error))
            elif event.event == "turn_started":
                caller.stop_playing(interrupted=True)
            elif event.event == "turn_ended" and caller.may_play.is_set():
                caller.stop_playing(interrupted=False)

    agent = Agent("Assistant", instructions=INSTRUCTIONS, tools=[clock(caller, stop_forcing)])
    if IS_FORCED:
        agent.model_settings.tool_choice, agent.reset_tool_choice = "get_time", False
    result = await VoicePipeline(workflow=Workflow(agent)).run(microphone := StreamedAudioInput())
    async with asyncio.TaskGroup() as group:
        group.create_task(listen())
        await beside(caller.converse(), speak())
        await microphone.add_audio(None)


async def reading(caller):
    """The pipeline's voice by itself, given a text that a chat model would answer."""
    caller.said = ["Please tell me a story about a dragon."]
    async for pcm in OpenAIVoiceModelProvider().get_tts_model(None).run(caller.said[0], TTSModelSettings()):
        caller.play(pcm)
    caller.stop_playing(interrupted=False)


run(24_000, realtime=realtime, pipeline=pipeline, reading=reading)
