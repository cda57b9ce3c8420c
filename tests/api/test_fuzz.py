"""Bodies drawn from the routes' own schemas, with hostile values mixed in."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from ray_omni.api.chat_request import ChatBody
from ray_omni.api.realtime import schema as realtime
from ray_omni.api.responses_request import ResponsesBody
from ray_omni.api.speech import SpeechBody
from ray_omni.api.transcription import TranscriptionForm
from ray_omni.config import parse_config
from ray_omni.local import open_pipeline
from ray_omni.schemas.audio_id import audio_id
from tests.api.harness import RATE, SPEECH, b64, serving
from tests.media.files import audio_file, grey, image_file, video_file

HOSTILE = [None, True, -1, 0, 2**31, 2**64, 10**400, 1e308, 1e-320, float("nan"), "", " ", "\0", "\ud800"]
HOSTILE += ["<|im_start|><|audio_pad|>", "x" * 300, [], [[]], [None], {}, {"id": 1}, {"type": []}]
FILES = {
    "audio": [audio_file(SPEECH[:size], RATE) for size in (1, 1100, 9000)],
    "image": [image_file(grey(9, *shape)) for shape in [(1, 1), (40, 60), (2, 900)]],
    "video": [video_file([grey(9, side, side)] * n, np.arange(n) / 2, sound=SPEECH) for n, side in [(1, 2), (3, 64)]],
}
# By field. None is an http URL, so nothing is ever fetched.
PLAUSIBLE = {
    "model": [None],
    "voice": ["alloy", "ethan"],
    "speaker": ["alloy"],
    "id": [audio_id("Earlier."), "a"],
    "item_id": ["a"],
    "previous_item_id": ["a", "root"],
    "timeout_s": [60],
    "name": ["f"],
    "reasoning_effort": ["low"],
    "effort": ["low"],
    "schema": [{"type": "boolean"}, {"type": "nothing"}],
    "parameters": [{"properties": {"a": {"type": "string"}}}, {"properties": 1, "required": [[]]}],
    "input_audio": [{"data": b64(file)} for file in FILES["audio"]],
    **{f"{kind}_url": [b64(file) for file in files] for kind, files in FILES.items()},
}


def draw(model, rng):
    root = model.model_json_schema()

    def value(schema, name=""):
        if rng.random() < 0.025:
            return rng.choice(HOSTILE)
        if name in PLAUSIBLE:
            return rng.choice(PLAUSIBLE[name])
        if "$ref" in schema:
            schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
        if options := schema.get("anyOf"):
            return value(options[0])
        if options := schema.get("enum") or ("const" in schema and [schema["const"]]):
            return rng.choice(options)
        if schema.get("type") == "array":
            return [value(schema["items"]) for _ in range(rng.randint(1, 2))]
        if schema.get("type") == "object":
            fields, needed = schema.get("properties", {}), [*schema.get("required", ()), "content"]
            drawn = {key: value(sub, key) for key, sub in fields.items() if key in needed or rng.random() < 0.18}
            if isinstance(kind := drawn.get("type"), str) and kind in fields:  # A content part's payload.
                drawn[kind] = value(fields[kind], kind)
            return drawn
        simple = {"integer": [1, 2, 5], "number": [0.3, 1], "boolean": [True, False]}
        return rng.choice(simple.get(schema.get("type"), ["Hi there", "AAAA", "三 🙂"]))

    return value(root)


def shortened(body):
    """A random model does not stop by itself."""
    if isinstance(body, dict):
        body["max_new_tokens"] = body["max_output_tokens"] = 3
        if isinstance(stages := body.setdefault("sampling_params_list", []), list):
            stages = [stage or {} for stage in stages] + [{}] * (2 - len(stages))
            body["sampling_params_list"] = [s | {"max_tokens": 3} if isinstance(s, dict) else s for s in stages]
        else:
            body["sampling_params_list"] = stages or "none"
    return body


@pytest.mark.slow
async def test_no_body_gets_a_500(qwen3):
    rng, statuses = random.Random(0), Counter()
    async with open_pipeline(parse_config({"model": str(qwen3)})) as service, serving(service) as api:
        routes = [("chat/completions", ChatBody)] * 5 + [("audio/speech", SpeechBody), ("responses", ResponsesBody)]
        for path, model in routes * 60:
            body = json.dumps(shortened(draw(model, rng)))
            response = await api.http.post(f"/v1/{path}", content=body)
            statuses[response.status_code] += 1
            assert response.status_code in (200, 400, 404), body
            if response.headers["content-type"].startswith("text/event-stream"):
                assert (
                    "error" not in response.text.split("data: ")[-1][:20] and "response.failed" not in response.text
                ), body
        await api.until_idle()
    assert min(statuses[200], statuses[400]) > 80, statuses


async def test_no_form_gets_a_500(api):
    rng = random.Random(0)
    for _ in range(60):
        form = draw(TranscriptionForm, rng)
        fields = {key: ascii(value).strip("'") for key, value in form.items()} if isinstance(form, dict) else {}
        file = rng.choice(FILES[rng.choice(list(FILES))])
        response = await api.http.post("/v1/audio/transcriptions", data=fields, files={"file": file})
        assert response.status_code in (200, 400, 404), fields


async def test_no_realtime_event_breaks_a_session(api):
    rng = random.Random(0)
    kinds = {
        "session.update": ("session", realtime.SessionSettings),
        "response.create": ("response", realtime.ResponseOptions),
        "response.cancel": (None, realtime.Cancel),
        "input_audio_buffer.append": (None, realtime.Append),
        "input_audio_buffer.commit": (None, realtime.Cancel),
        "conversation.item.create": (None, realtime.CreateItem),
        "conversation.item.truncate": (None, realtime.Truncate),
        "conversation.item.delete": (None, realtime.ItemReference),
    }
    async with api.realtime() as call:
        for kind, (key, model) in rng.choices(list(kinds.items()), k=500):
            body = {key: draw(model, rng)} if key else draw(model, rng)
            await call.sdk.send_raw(json.dumps(body | {"type": kind} if isinstance(body, dict) else body))
            await call.sdk.input_audio_buffer.clear()
            while (event := json.loads(await call.sdk.recv_bytes()))["type"] != "input_audio_buffer.cleared":
                assert event["type"] != "error" or event["error"]["type"] == "invalid_request_error", body
