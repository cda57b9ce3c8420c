"""A user's script beside `ray-omni serve`. It takes the port and a folder, and ends with the Ray Data example."""

import asyncio
import json
import runpy
import sys
from pathlib import Path

from ray_omni import Audio, BadRequest, Request, Sampling, TextDelta
from ray_omni.client import Client

EXAMPLES = Path(__file__).parents[2] / "examples"
port, folder = sys.argv[1], Path(sys.argv[2])
client = Client.attach(int(port))

messages, brief = [{"role": "user", "content": "What is the capital of France?"}], Sampling(max_tokens=8, temperature=0)
reply = client.generate(messages, speak=True, voice="alloy", thinker=brief, seed=0)
reply.audio.save(folder / "answer.flac")
clip, refusals = Audio.load(folder / "answer.flac"), []
for ask in client.generate, lambda request: list(client.stream(request)):
    try:
        ask(Request(say="Hello.", speak=True, voice="nobody"))
    except BadRequest as error:
        refusals.append(error.param)


async def from_a_loop():
    text = [event.text async for event in client.stream_async(messages, thinker=brief) if isinstance(event, TextDelta)]
    return "".join(text), await client.transcribe_async(clip, "en"), (await client.status_async())["model"]


results = [(reply.text, client.transcribe(clip), client.status()["model"]), asyncio.run(from_a_loop())]
(folder / "results.json").write_text(json.dumps({"results": results, "refusals": refusals}))

sys.argv = ["example", str(EXAMPLES / "lines.csv"), str(folder / "speech"), "--port", port]
runpy.run_path(str(EXAMPLES / "ray_data_speech.py"), run_name="__main__")
