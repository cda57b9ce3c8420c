"""Models that do not do everything."""

import pytest
import websockets

from tests.api.harness import RATE, SPEECH, Scripted, refusal, serving
from tests.media.files import audio_file

CHAT, REALTIME, SPEAK, TRANSCRIBE, TRANSLATE = (
    "/v1/chat/completions",
    "/v1/realtime",
    "/v1/audio/speech",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
)
CHATS = [CHAT, "/v1/responses"]
CALLS = {
    "/v1/responses": {"json": {"input": "Hi"}},
    CHAT: {"json": {"messages": [{"role": "user", "content": "Hi"}]}},
    SPEAK: {"json": {"input": "Hi"}},
    TRANSCRIBE: {"files": {"file": audio_file(SPEECH, RATE)}},
    TRANSLATE: {"files": {"file": audio_file(SPEECH, RATE)}},
}


@pytest.mark.parametrize(
    ("abilities", "media", "inputs", "outputs", "routes"),
    [
        (["transcription"], ["audio"], ["audio"], ["text"], [REALTIME, TRANSCRIBE, TRANSLATE]),
        (["speech"], [], ["text"], ["audio"], [SPEAK]),
        (["chat", "transcription"], ["audio"], ["text", "audio"], ["text"], [*CHATS, REALTIME, TRANSCRIBE, TRANSLATE]),
        (["chat", "speech"], ["image"], ["text", "image"], ["text", "audio"], [*CHATS, REALTIME, SPEAK]),
    ],
)
async def test_the_card_lists_what_works_and_the_other_routes_point_there(abilities, media, inputs, outputs, routes):
    async with serving(Scripted(inputs=media, abilities=abilities)) as api:
        (card,) = (await api.http.get("/v1/models")).json()["data"]
        assert (card["inputs"], card["outputs"], card["routes"]) == (inputs, outputs, routes)
        for route, call in CALLS.items():
            response = await api.http.post(route, **call)
            assert response.is_success if route in routes else routes[0] in refusal(response)["message"]
        if REALTIME not in routes:
            with pytest.raises(websockets.InvalidStatus) as denial:
                await websockets.connect(api.url.replace("http", "ws") + REALTIME)
            assert denial.value.response.status_code == 400 and b"can only read" in denial.value.response.body


async def test_a_text_over_the_limit_names_the_key():
    async with serving(service := Scripted(), limits={"max_speech_characters": 5}) as api:
        assert (await api.http.post(SPEAK, json={"input": "ééééé"})).is_success
        error = refusal(await api.http.post(SPEAK, json={"input": "Hello."}))
    assert (
        error["param"] == "input" and "limits.max_speech_characters" in error["message"] and len(service.requests) == 1
    )
