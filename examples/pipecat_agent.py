"""A Pipecat voice agent with a tool, on this machine's microphone and loudspeaker. Wear headphones.

    pip install "pipecat-ai[local]>=1.15"
    ray-omni serve
    python examples/pipecat_agent.py --force-tool

It joins a transcription, a chat and a speech service, or holds the whole call over one WebSocket.
"""

import argparse
import asyncio
import os
from datetime import datetime

from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair, LLMUserAggregatorParams
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.realtime.events import (
    AudioConfiguration,
    AudioInput,
    InputAudioTranscription,
    SessionProperties,
    SessionUpdateEvent,
)
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.transports.base_transport import BaseTransport
from pipecat.workers.runner import WorkerRunner

KEY = os.environ.get("RAY_OMNI_API_KEY") or "unused"
INSTRUCTIONS = "Answer in one short sentence."
CLOCK = FunctionSchema("get_time", "The time of day.", properties={}, required=[])


def make_agent(
    transport: BaseTransport, url: str, realtime: bool, force_tool: bool
) -> tuple[PipelineWorker, LLMContext]:
    """The agent opens the call by telling the time."""
    choice = "required" if force_tool else "auto"
    context = LLMContext([{"role": "user", "content": "What time is it?"}], tools=[CLOCK], tool_choice=choice)
    if realtime:
        hearing = AudioConfiguration(input=AudioInput(transcription=InputAudioTranscription()))
        session = SessionProperties(instructions=INSTRUCTIONS, tool_choice=choice, audio=hearing)
        llm = OpenAIRealtimeLLMService(
            base_url=f"{url.replace('http', 'ws', 1)}/realtime",
            api_key=KEY,
            settings=OpenAIRealtimeLLMService.Settings(session_properties=session),
        )
        user, assistant = LLMContextAggregatorPair(context)
        steps = [user, llm]
    else:
        settings = OpenAILLMService.Settings(system_instruction=INSTRUCTIONS)
        llm = OpenAILLMService(base_url=url, api_key=KEY, settings=settings)
        listening = LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer())
        user, assistant = LLMContextAggregatorPair(context, user_params=listening)
        # By default it waits 3 s for sound, which a busy CPU can miss.
        voice = OpenAITTSService(base_url=url, api_key=KEY, stop_frame_timeout_s=30)
        steps = [OpenAISTTService(base_url=url, api_key=KEY), user, llm, voice]

    async def get_time(params: FunctionCallParams) -> None:
        if force_tool:  # Or every answer would be another call.
            context.set_tool_choice("none")
            if realtime:
                await llm.send_client_event(SessionUpdateEvent(session=SessionProperties(tool_choice="none")))
        await params.result_callback(f"It is {datetime.now():%H:%M}.")

    llm.register_function(CLOCK.name, get_time)
    worker = PipelineWorker(Pipeline([transport.input(), *steps, transport.output(), assistant]))

    @worker.event_handler("on_pipeline_started")
    async def open_call(worker: PipelineWorker, frame: object) -> None:
        await worker.queue_frame(LLMRunFrame())

    return worker, context


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--realtime", action="store_true", help="one WebSocket, in place of three services")
    parser.add_argument(
        "--force-tool", action="store_true", help="for a model too small to choose it, like the default"
    )
    options = parser.parse_args()

    from pipecat.transports.local.audio import LocalAudioTransport, LocalAudioTransportParams  # It needs PortAudio.

    transport = LocalAudioTransport(LocalAudioTransportParams(audio_in_enabled=True, audio_out_enabled=True))
    worker, _ = make_agent(transport, options.url, options.realtime, options.force_tool)
    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()


if __name__ == "__main__":
    asyncio.run(main())
