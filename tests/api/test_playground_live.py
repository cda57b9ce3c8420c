"""Live calls from the page, in headless Chromium with a fake microphone."""

import asyncio
import re
from unittest.mock import AsyncMock

import pytest
from playwright.async_api import expect

from ray_omni.common.errors import StageLost
from ray_omni.pipeline.control.call_store import MemoryCallStore
from tests.api.browser import READING, Network
from tests.api.harness import TEXT, Scripted, eventually
from tests.api.playground_page import (
    LONG,
    MARKS,
    PNG,
    SIZES,
    answer,
    ask,
    attach,
    box,
    button,
    microphones,
    problem,
    resize,
    said,
    send,
)

pytestmark = MARKS
needs_speech = pytest.mark.skipif(not READING.exists(), reason="pocketsphinx-testdata is not installed")


async def end_turn(page):
    """Lets the server hear the microphone's speech, and then silence."""
    await expect(page.locator("#phase")).to_have_text("Hearing you")
    await button(page, "Mute").click()


async def sent(page, type):
    return [event for event in await page.evaluate("spy.sent") if event["type"] == type]


@needs_speech
async def test_a_live_call_hears_answers_and_is_interrupted(page, service):
    await attach(page, ("a.png", "image/png", PNG))
    await ask(page, "Typed")
    service.repeats = LONG
    await page.get_by_label("Voice").select_option("Nova")
    await button(page, "Go live").dblclick()
    await end_turn(page)
    await expect(page.locator("article.user").nth(1)).to_have_text("transcribed")
    spoken = page.locator("article.assistant").nth(1)
    await expect(spoken.locator(".note")).to_have_text(re.compile(r"^Spoke \d+\.\d\d s after your voice stopped\.$"))
    await expect(spoken.locator(".timeline")).to_contain_text(re.compile("silence.*thinker.*talker.*audio played"))
    request = service.requests[-1]
    assert said(request) == [("user", "<Image>Typed"), ("assistant", TEXT), ("user", "<Audio>")]
    assert request.voice == "Nova"
    assert await page.evaluate("spy.tracks[0].getSettings().echoCancellation") is True

    await page.evaluate("spy.stopped = 0")
    await button(page, "Mute").click()  # The user talks over the answer.
    await expect(spoken).to_contain_text("Interrupted")
    await expect(spoken.locator(".unheard")).to_contain_text("four.")
    (cut,) = await sent(page, "conversation.item.truncate")
    assert await page.evaluate("spy.stopped") > 0 and 0 <= cut["audio_end_ms"] < 1000 * LONG
    heard = (TEXT * LONG).removesuffix(await spoken.locator(".unheard").text_content())

    service.repeats = 1
    await end_turn(page)
    await expect(page.locator("article.assistant").nth(2)).to_contain_text("Spoke")
    await expect(page.locator("article.user").nth(2)).to_have_text("transcribed")
    assert "".join(text for role, text in said(service.requests[-1])[2:] if role == "assistant") == heard
    await expect(button(page, "Stop")).to_be_disabled()  # It has played to the end.
    await button(page, "End call").click()
    assert await microphones(page) == ["ended"]
    await ask(page, "Typed again")
    texts = "|".join(text for _, text in said(service.requests[-1])[2:])
    assert texts == f"transcribed{f'|{heard}|' if heard else chr(10)}transcribed|{TEXT}|Typed again"
    await expect(problem(page)).to_be_hidden()


@needs_speech
async def test_a_live_call_takes_settings_stops_and_outlives_its_connection(page, service, network):
    service.midway = asyncio.Event()
    await page.get_by_label("Speak").uncheck()
    await button(page, "Go live").press("Enter")
    await end_turn(page)
    await expect(answer(page)).to_contain_text("One twö")
    await page.keyboard.press("Escape")
    await expect(answer(page)).to_contain_text("Interrupted")
    await eventually(lambda: not service.running)
    assert not service.requests[-1].speak and not await sent(page, "conversation.item.truncate")

    await expect(page.locator("article.user")).to_have_text("transcribed")
    await button(page, "Mute").click()
    await expect(page.locator("article.user")).to_have_count(2)
    network.cut()
    await expect(problem(page)).to_contain_text("The connection to the server was lost")
    await expect(page.locator("article.user")).to_have_count(1)  # The turn that never ended is gone.
    await expect(box(page)).to_be_focused()
    assert await microphones(page) == ["ended"]

    network.mend()
    service.midway = StageLost("The talker is gone.")
    await button(page, "Go live again").click()
    await end_turn(page)
    await expect(problem(page)).to_have_text("The talker is gone.")
    await expect(answer(page)).to_contain_text("Cut short by an error")
    assert said(service.requests[-1]) == [("user", "transcribed"), ("assistant", "One twö"), ("user", "<Audio>")]

    await button(page, "Dismiss").click()
    await expect(page.locator("#turns")).to_be_hidden()  # This server has only a timer.
    await button(page, "End call").click()
    await page.route("**/status", lambda route: route.fulfill(json={"turn_detection": {"is_loaded": True}}))
    await button(page, "Go live").click()
    await page.locator("#turns").select_option(label="when I sound done, patiently")
    detection = (await sent(page, "session.update"))[-1]["session"]["audio"]["input"]["turn_detection"]
    assert detection == {"type": "semantic_vad", "eagerness": "low"}
    await button(page, "New chat").click()
    assert await microphones(page) == ["ended"] * 3 and not await page.locator("article").count()


@needs_speech
@pytest.mark.parametrize("service", [Scripted(inputs=["audio"], abilities=["transcription"])])
async def test_a_transcription_server_writes_down_a_live_call(page):
    await button(page, "Go live").click()
    await end_turn(page)
    await expect(page.locator("article")).to_have_text(["transcribed"])
    await expect(problem(page)).to_be_hidden()


@needs_speech
@SIZES
async def test_ending_a_call_or_a_recording_leaves_the_keys_to_the_box_and_only_played_words(page, service, size):
    await resize(page, size)
    service.repeats = LONG
    await button(page, "Go live").click()
    await end_turn(page)
    await expect(answer(page)).to_contain_text("Spoke")
    await button(page, "End call").click()
    await page.keyboard.type("a b")
    await expect(box(page)).to_have_value("a b")
    await expect(answer(page).locator(".unheard")).to_contain_text(TEXT * 10)
    assert await sent(page, "conversation.item.truncate")

    service.repeats = 1
    await button(page, "Record").click()
    await expect(page.get_by_role("timer")).to_have_text(re.compile(r"00:(?!00)"))
    await button(page, "Finish and send").click()
    await expect(page.locator("article.assistant").nth(1)).to_contain_text("Finished")
    await page.keyboard.type(" c")
    await expect(box(page)).to_have_value(" c")
    assert await microphones(page) == ["ended"] * 2
    assert len("".join(text for _, text in said(service.requests[-1]))) < len(TEXT) * LONG / 2


@needs_speech
async def test_a_connection_that_goes_silent_is_called_lost_and_a_slow_answer_is_not(browser, page, service, network):
    service.before = asyncio.Event()
    caller, patient = await browser.new_page(), await browser.new_page()
    await caller.goto(network.url)
    await button(caller, "Go live").click()
    await expect(caller.locator("#phase")).to_have_text("Hearing you")
    async with Network(network.server_url) as other:
        await patient.goto(other.url)
        await expect(patient.locator("#model")).to_have_text("scripted")
        await send(patient, "Take your time")
        await send(page, "Hi")
        await eventually(lambda: service.running >= 2)
        network.go_silent()
        for lost in page, caller:
            await expect(problem(lost)).to_contain_text("The connection to the server was lost")
        await expect(box(page)).to_have_value("Hi")
        assert await microphones(caller) == ["ended"] and not await page.locator("article").count()
        service.before.set()
        await expect(answer(patient)).to_contain_text("Finished")
        await asyncio.gather(caller.close(), patient.close())


@needs_speech
@pytest.mark.parametrize("loses_store", [False, True], ids=["resumed", "the server has lost the call"])
async def test_a_call_reconnects_by_itself_with_its_conversation(page, service, network, loses_store, monkeypatch):
    await attach(page, ("a.png", "image/png", PNG))
    await ask(page, "Typed")
    await button(page, "Go live").click()
    await end_turn(page)
    await expect(page.locator("article.assistant").nth(1)).to_contain_text("Spoke")
    await expect(page.locator("#phase")).to_have_text("Muted")
    if loses_store:
        monkeypatch.setattr(MemoryCallStore, "claim", AsyncMock(return_value=None))
    network.cut()
    await expect(page.locator("#phase")).to_have_text("Reconnecting…")
    network.mend()
    await expect(page.locator("#phase")).to_have_text("Muted")
    await button(page, "Mute").click()
    await end_turn(page)
    await expect(page.locator("article.assistant").nth(2)).to_contain_text("Spoke")
    earlier = [("user", "<Image>Typed"), ("assistant", TEXT), ("user", "transcribed"), ("assistant", TEXT)]
    assert said(service.requests[-1]) == [*earlier, ("user", "<Audio>")]
    assert await microphones(page) == ["live"]
    await expect(problem(page)).to_be_hidden()
