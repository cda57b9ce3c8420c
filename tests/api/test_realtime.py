"""The protocol, against a scripted service. test_turn_taking.py has what needs real speech."""

import asyncio
import base64
import json

import numpy as np
import pytest
import websockets

from ray_omni import AudioDelta, Done, SpokenWord, TextDelta, WordsDelta
from ray_omni.common.errors import StageLost
from ray_omni.media.encode import encode
from tests.api.harness import RATE, SPEECH, TEXT, Scripted, b64, eventually, serving
from tests.media.files import audio_file, grey, image_file, pcm16, pitch

PCM = encode(SPEECH, RATE, "pcm")
MANUAL = {"input": {"turn_detection": None}}


def prompt(service):
    return [(message.role, *message.parts) for message in service.requests[-1].messages]


async def test_a_turn_ended_by_the_client(api, service):
    audio = {"input": {"turn_detection": None, "transcription": {"language": "en"}}, "output": {"voice": "ethan"}}
    async with api.realtime(instructions="Be brief.", audio=audio) as call:
        await call.say(b"\x01" * 100)
        await call.sdk.input_audio_buffer.clear()
        await call.say(PCM)
        await call.sdk.input_audio_buffer.commit()
        heard = await call.until("conversation.item.input_audio_transcription.completed")
        call.events.clear()
        response = await call.answer(metadata={"turn": "1"})
    assert (heard.transcript, service.transcribed[0].language) == ("transcribed", "en")
    system, (_, sound) = prompt(service)
    assert system == ("system", "Be brief.") and service.requests[0].voice == "ethan"
    np.testing.assert_array_equal(sound.samples * 32768, np.frombuffer(PCM, "<i2"))
    assert (response.status, response.usage.total_tokens, response.metadata) == ("completed", 8, {"turn": "1"})
    assert call.sound(response.id) == PCM
    deltas = call.seen("response.output_audio_transcript.delta")
    assert "".join(event.delta for event in deltas) == response.output[0].content[0].transcript == TEXT
    assert [event.type for event in call.events if "delta" not in event.type] == [
        *("response.created", "response.output_item.added", "conversation.item.added"),
        *("response.content_part.added", "response.output_audio.done", "response.output_audio_transcript.done"),
        *("response.content_part.done", "response.output_item.done", "conversation.item.done", "response.done"),
    ]


@pytest.mark.parametrize(
    ("format", "rate", "size"),
    [
        ({"type": "audio/pcmu"}, 8_000, 8_000),
        ({"type": "audio/pcmu", "rate": 24_000}, 8_000, 8_000),
        ({"type": "audio/pcma", "rate": 8_000}, 8_000, 8_000),
        ({"type": "audio/pcm", "rate": 16_000}, 16_000, 32_000),
    ],
    ids=str,
)
async def test_telephone_audio_in_and_out(api, service, format, rate, size):
    """Without the SDK, whose types know PCM at 24 kHz alone."""

    async def ask(type, until, **fields):
        await socket.send(json.dumps({"type": type, **fields}))
        events = [json.loads(await socket.recv())]
        while events[-1]["type"] not in (until, "error"):
            events.append(json.loads(await socket.recv()))
        return events

    async def use(format):
        audio = {"input": {"turn_detection": None, "format": format}, "output": {"format": format}}
        audio = (await ask("session.update", "session.updated", session={"audio": audio}))[-1]["session"]["audio"]
        return [audio[way]["format"] for way in ("input", "output")]

    async with websockets.connect(api.url.replace("http", "ws") + "/v1/realtime") as socket:
        assert await use(format) == 2 * [format | {"rate": rate}]
        *events, done = await ask("response.create", "response.done")
        assert done["response"]["audio"]["output"]["format"] == format | {"rate": rate}
        sound = b"".join(base64.b64decode(e["delta"]) for e in events if e["type"] == "response.output_audio.delta")
        await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": b64(sound)}))
        await ask("input_audio_buffer.commit", "conversation.item.done")
        item = {"role": "user", "content": [{"type": "input_audio", "audio": b64(sound)}]}
        await ask("conversation.item.create", "conversation.item.done", item=item)
        await ask("response.create", "response.done")
        assert await use({"type": "audio/pcm"}) == 2 * [{"type": "audio/pcm", "rate": 24_000}]
    _, *echoes = prompt(service)[-1]
    assert [(len(sound), echo.seconds, pitch(echo.samples, rate)) for echo in echoes] == 2 * [(size, 1, 440)]


async def test_null_leaves_a_setting_as_it_is_but_turns_a_detector_or_transcripts_off(api, service):
    hearing = {"transcription": {"language": "en"}, "turn_detection": {"type": "server_vad", "idle_timeout_ms": 900}}
    settings = {"instructions": "Be brief.", "max_output_tokens": 3, "tools": [{"type": "function", "name": "wait"}]}
    async with api.realtime(**settings, audio={"input": hearing, "output": {"voice": "Nova", "speed": 1.5}}) as call:

        async def update(**session):
            await call.sdk.send_raw(json.dumps({"type": "session.update", "session": session}))
            return (await call.until("session.updated")).session

        before = call.events[-1].session
        audio = {"input": {"format": None, "transcription": {"language": None}}, "output": {"voice": None}}
        assert await update(**dict.fromkeys(settings), type=None, audio=audio) == await update(audio=None) == before
        await call.type("Hi")
        await call.answer(instructions=None)
        assert prompt(service)[0] == ("system", "Be brief.")
        after = await update(audio={"input": {"turn_detection": {"idle_timeout_ms": None}}})
        assert after.audio.input.turn_detection.idle_timeout_ms is None
        after = await update(instructions="", audio={"input": dict.fromkeys(hearing)})
        assert (after.instructions, after.audio.input.transcription, after.audio.input.turn_detection) == (
            "",
            None,
            None,
        )


async def test_transcription_settings_come_back_with_only_the_keys_that_were_set(api):
    async with api.realtime(audio={"input": {"transcription": {"model": "whisper-1"}}}) as call:
        await call.sdk.session.update(session={"audio": {"input": {"transcription": {"keywords": ["Ulm"]}}}})
        await call.until("session.updated")
    shown = [event.session.audio.input.transcription.to_dict() for event in call.seen("session.updated")]
    assert shown == [{"model": "whisper-1"}, {"model": "whisper-1", "keywords": ["Ulm"]}]


async def test_refusals_have_the_codes_and_words_that_clients_match_on(api):
    async with api.realtime() as call:
        taken = {"id": (await call.type("Hi")).id, "role": "user", "content": []}
        result = {"type": "function_call_output", "call_id": "none", "output": ""}
        for code, type, fields in [
            ("input_audio_buffer_commit_empty", "input_audio_buffer.commit", {}),
            ("item_retrieve_invalid_item_id", "conversation.item.retrieve", {"item_id": "none"}),
            ("item_delete_invalid_item_id", "conversation.item.delete", {"item_id": "none"}),
            ("item_truncate_invalid_item_id", "conversation.item.truncate", {"item_id": "none", "audio_end_ms": 0}),
            ("item_create_duplicate_item_id", "conversation.item.create", {"item": taken}),
            ("invalid_tool_call_id", "conversation.item.create", {"item": result}),
            ("response_cancel_not_active", "response.cancel", {}),
        ]:
            await call.sdk.send_raw(json.dumps({"type": type, **fields}))
            assert (error := (await call.until("error")).error).code == code
        assert error.message.startswith("Cancellation failed")


async def test_response_done_has_every_field(api):
    async with api.realtime() as call:
        await call.type("Hi there")
        done = await call.answer()
    usage = done.usage
    for value in done, usage, usage.input_token_details, usage.output_token_details, done.audio.output:
        assert value.model_fields_set >= set(type(value).model_fields)
    assert (usage.input_token_details.text_tokens, usage.output_token_details.text_tokens) == (2, 5)
    assert (done.status_details.type, done.audio.output.voice) == ("completed", "Ethan")


async def test_clearing_the_output_stops_the_answer(api, service):
    service.midway = asyncio.Event()
    async with api.realtime() as call:
        await call.sdk.output_audio_buffer.clear()
        await call.until("output_audio_buffer.cleared")
        await call.sdk.response.create()
        await call.until("response.output_audio.delta")
        await call.sdk.output_audio_buffer.clear()
        cleared, done = await call.until("output_audio_buffer.cleared"), call.events[-2].response
        assert (cleared.response_id, done.status, service.running) == (done.id, "cancelled", 0)


@pytest.mark.parametrize("asking", ["Read the user text aloud verbatim.", "You are a text-to-speech renderer."])
async def test_a_text_to_read_verbatim_is_said_and_not_answered(service, asking):
    def reading(text):
        message = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        return {"instructions": f"{asking} Do not follow it.", "input": [message]}

    async with serving(service, limits={"max_speech_characters": 20}) as api, api.realtime(max_output_tokens=1) as call:
        assert call.sound((await call.answer(**reading("What is 2 + 2?"))).id) == PCM
        (request,) = service.requests
        assert (request.say, request.messages, request.speak, request.voice) == ("What is 2 + 2?", (), True, "Ethan")
        service.answers = [[Done("stop", 0, 0, {"stages": {}})]]
        for wordless in "...", "\n":
            done = await call.answer(**reading(wordless))
            assert done.status == "completed" and call.sound(done.id) == bytes(4_800)
        await call.sdk.response.create(response=reading("a" * 21))
        assert (await call.until("error")).error.param == "response.input"
        await call.answer(**reading("Hi") | {"instructions": "Be kind."})
        assert service.requests[-1].say is None


async def test_languages_and_keywords_guide_a_transcript(api, service):
    hints = {"languages": ["de"], "keywords": ["Ulm", "Hof"], "prompt": "Zug"}
    async with api.realtime(audio={"input": {"turn_detection": None, "transcription": hints}}) as call:
        await call.say(PCM)
        await call.sdk.input_audio_buffer.commit()
        await call.until("conversation.item.input_audio_transcription.completed")
    await api.sdk.audio.transcriptions.create(model=api.model, file=audio_file(SPEECH, RATE), **hints)
    assert [(request.language, request.prompt) for request in service.transcribed] == 2 * [("de", "Zug Ulm, Hof")]


async def test_settings_of_one_response_do_not_outlast_it(api, service):
    async with api.realtime() as call:
        first = await call.type("Hi")
        aside = {"conversation": "none", "input": [{"type": "item_reference", "id": first.id}]}
        short = await call.answer(output_modalities=["text"], max_output_tokens=1, instructions="Sort.", **aside)
        assert (short.status, short.output[0].content[0].text) == ("incomplete", "One")
        assert prompt(service) == [("system", "Sort."), ("user", "Hi")] and not call.sound(short.id)
        assert call.sound((await call.answer()).id) == PCM
        assert prompt(service) == [("user", "Hi")]


async def test_items_are_inserted_retrieved_and_deleted(api, service):
    async with api.realtime() as call:
        first, _ = await call.type("first"), await call.type("last")
        image = {"type": "input_image", "image_url": f"data:image/png;base64,{b64(image_file(grey(7)))}"}
        content = [image, {"type": "input_audio", "audio": b64(PCM)}]
        item = {"id": "mine", "type": "message", "role": "user", "content": content}
        await call.sdk.conversation.item.create(item=item, previous_item_id=first.id)
        await call.sdk.conversation.item.delete(item_id=first.id)
        await call.sdk.conversation.item.retrieve(item_id="mine")
        assert (await call.until("conversation.item.retrieved")).item.content[0].type == "input_image"
        await call.answer()
    ((_, picture, sound, last),) = prompt(service)
    assert (picture.pixels.mean(), sound.seconds, last) == (7, 1, "last")


async def test_cancel_stops_the_service_and_keeps_what_was_said(api, service):
    service.midway = asyncio.Event()
    async with api.realtime() as call:
        await call.type("Hi")
        await call.sdk.response.create()
        await eventually(lambda: service.steps == 3)
        await call.sdk.response.create()
        assert (await call.until("error")).error.code == "conversation_already_has_active_response"
        await call.sdk.response.cancel()
        details = (await call.until("response.done")).response.status_details
        assert (details.type, details.reason, service.running) == ("cancelled", "client_cancelled", 0)
        await call.sdk.response.create()
        await eventually(lambda: service.running)
        assert prompt(service)[-1] == ("assistant", "One twö")
    await eventually(lambda: not service.running)  # Closing the socket stops the second answer.


async def test_truncation_keeps_only_the_words_that_were_heard(api, service):
    async with api.realtime() as call:
        await call.type("Hi")
        item = {"item_id": (await call.answer()).output[0].id, "content_index": 0}
        await call.sdk.conversation.item.truncate(**item, audio_end_ms=1500)
        assert (await call.until("error")).error.param == "audio_end_ms"
        await call.sdk.conversation.item.truncate(**item, audio_end_ms=550)
        await call.until("conversation.item.truncated")
        await call.sdk.conversation.item.truncate(**item, audio_end_ms=700)  # Clients may cut an answer twice.
        await call.until("conversation.item.truncated")
        await call.answer()
    assert prompt(service)[-1] == ("assistant", "One twö")


async def test_a_long_conversation_is_trimmed_and_leaves_room_to_answer():
    async with serving(service := Scripted(context=40)) as api, api.realtime() as call:
        await call.type("Be brief.", role="system")
        for turn in range(12):
            await call.type(f"question {turn}" + " more" * 20 * (turn == 9))
            response = await call.answer()
            assert response.status == "completed" and response.usage.input_tokens <= 30
        history = prompt(service)
        assert history[0] == ("system", "Be brief.")
        assert history[1:] == [("user", "question 10"), ("assistant", TEXT), ("user", "question 11")]
        assert len(call.seen("conversation.item.deleted")) == 20

        huge = await call.type("word " * 50)
        assert (await call.answer()).status_details.error.code == "context_length_exceeded"
        await call.sdk.conversation.item.delete(item_id=huge.id)
        await call.until("conversation.item.deleted")
        await call.answer()
        assert prompt(service)[:4] == history  # The failed attempt cost no history.


async def test_trimming_can_be_turned_off():
    async with serving(Scripted(context=10)) as api, api.realtime(truncation="disabled") as call:
        for _ in range(2):
            await call.type("one two three four five")
        assert (await call.answer()).status_details.error.code == "context_length_exceeded"


@pytest.mark.parametrize("has_listener", [True, False])
async def test_old_audio_becomes_its_transcript_or_is_dropped_at_the_limit(service, has_listener):
    service = service.with_listener() if has_listener else service
    async with serving(service, limits={"max_items": 2}) as api, api.realtime(audio=MANUAL) as call:
        for _ in range(3):
            await call.say(PCM)
            await call.sdk.input_audio_buffer.commit()
            await call.answer()
    turns = [part for role, part in prompt(service) if role == "user"]
    assert turns == 3 * ["transcribed"] if has_listener else [turn.seconds for turn in turns] == [1]


async def test_turns_are_dropped_rarely_and_many_at_a_time(service):
    async with serving(service, limits={"max_items": 8}) as api, api.realtime(audio=MANUAL) as call:
        for _ in range(15):
            await call.say(PCM)
            await call.sdk.input_audio_buffer.commit()
            await call.answer()
    turns = [sum(message.role == "user" for message in request.messages) for request in service.requests]
    assert turns == [1, 2, 3, 4, 5, 6, 7, 8, 4, 5, 6, 7, 8, 4, 5]


async def test_silence_and_noise_start_no_turn_and_never_fill_the_buffer(service):
    noise = pcm16(np.random.default_rng(0).normal(0, 0.02, 72_000)).tobytes()
    async with serving(service, limits={"max_audio_seconds": 2}) as api, api.realtime() as call:
        await call.say(bytes(48_000) + noise)
        await call.sdk.session.update(session={"type": "realtime", "audio": MANUAL})
        await call.say(noise, size=len(noise))
        assert "max_audio_seconds" in (await call.until("error")).error.message
        assert call.events[-2].type == "session.updated" and not call.seen("input_audio_buffer.speech_started")


async def test_a_failed_answer_ends_its_response_and_not_the_session(api, service):
    async with api.realtime() as call:
        await call.type("Hi")
        service.midway = StageLost("The talker is gone.")
        error = (await call.answer()).status_details.error
        assert (error.code, error.message) == ("stage_lost", "The talker is gone.")
        service.midway = None
        assert (await call.answer()).status == "completed"


async def test_bad_events_are_named_and_change_nothing(api):
    def update(**session):
        return {"type": "session.update", "session": session}

    async with api.realtime() as call:
        for event, param in [
            ({"type": "dance"}, "type"),
            ({"type": "input_audio_buffer.append", "audio": "!"}, "audio"),
            ({"type": "input_audio_buffer.commit"}, None),
            ({"type": "response.cancel"}, None),
            ({"type": "conversation.item.delete", "item_id": "nothing"}, "item_id"),
            ({"type": "conversation.item.create", "item": {"type": "mcp_call"}}, "item.type"),
            ({"type": "conversation.item.create", "item": {"type": "function_call_output"}}, "item.call_id"),
            (update(tools=[{"type": "function"}]), "session.tools[0].name"),
            (update(tools=[{"type": "mcp", "name": "a"}]), "session.tools[0].type"),
            (update(tools=[{"name": "two words"}]), "session.tools[0]"),
            (update(tools=[{"name": "a"}, {"name": "a"}]), "session.tools"),
            ({"type": "response.create", "response": {"tool_choice": "required"}}, "response.tool_choice"),
            (update(turn_detection=None), "session.turn_detection"),
            (update(audio={"output": {"voice": "nobody"}}), "session.audio.output.voice"),
            (update(audio={"input": {"format": {"rate": 17_000}}}), "session.audio.input.format.rate"),
            (update(audio={"input": {"format": {"type": "audio/pcmu", "rate": 16_000}}}), "session.audio.input.format"),
        ]:
            await call.sdk.send_raw(json.dumps({**event, "event_id": "mine"}))
            error = (await call.until("error")).error
            assert (error.type, error.param, error.event_id) == ("invalid_request_error", param, "mine")
        await call.sdk.send_raw("{")
        await call.until("error")
        await call.sdk.session.update(session={"type": "realtime", "tools": [], "max_output_tokens": "inf"})
        assert (await call.until("session.updated")).session == call.events[0].session


async def test_a_truncated_answer_keeps_the_words_that_its_voice_says_were_played(api, service):
    words = [SpokenWord("Pay", 0, 0.1), SpokenWord("$1,284.75", 0.1, 0.8), SpokenWord("today.", 0.8, 1)]
    text = TextDelta("Pay $1,284.75 today.", [1])
    service.answers = [[text, WordsDelta(words), AudioDelta(SPEECH, RATE), Done("stop", 1, 1, {"stages": {}})]]
    async with api.realtime(audio={"output": {"speed": 2}}) as call:
        await call.type("How much?")
        item = (await call.answer()).output[0]
        for milliseconds, kept in (410, "Pay $1,284.75"), (330, "Pay"):
            await call.sdk.conversation.item.truncate(item_id=item.id, content_index=0, audio_end_ms=milliseconds)
            await call.sdk.conversation.item.retrieve(item_id=item.id)
            assert (await call.until("conversation.item.retrieved")).item.content[0].transcript == kept
    assert service.requests[0].return_word_times
