"""The page in headless Chromium, with a fake microphone."""

import asyncio
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from ray_omni.pipeline.errors import StageLost
from ray_omni.pipeline.protocol.request import Audio, Image
from tests.api.harness import TEXT, Scripted, eventually, serving
from tests.media.files import grey, image_file

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")]

FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"),
    *("--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
]
# Notes the length of every sound that the page starts, and counts those it stops.
LISTEN = """
window.heard = { seconds: 0, stopped: 0 };
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (at) { heard.seconds += this.buffer.duration; start.call(this, at); };
AudioBufferSourceNode.prototype.stop = function () { heard.stopped++; stop.call(this); };
"""


@pytest.fixture
async def page(service, monkeypatch):
    monkeypatch.setenv("RAY_OMNI_API_KEY", "sesame")
    async with serving(service) as api, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page = await browser.new_page(http_credentials={"username": "me", "password": "sesame"})
        faults, urls = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))
        await page.add_init_script(LISTEN)
        await page.goto(api.url)
        await expect(page.locator("#model")).to_have_text("scripted")
        yield page
        await browser.close()
    assert not faults and all(url.removeprefix("blob:").startswith((api.url, "data:")) for url in urls)


async def send(page, text):
    await page.get_by_label("Message").click()
    await page.keyboard.type(text)
    await page.keyboard.press("Enter")
    return page.locator("article.assistant").last


async def test_type_attach_record_and_hear(page, service):
    await page.get_by_label("Voice").select_option("Nova")
    await page.set_input_files("#picker", {"name": "a.png", "mimeType": "image/png", "buffer": image_file(grey(9))})
    answer = await send(page, "<b>What is this?</b>")
    await expect(answer).to_contain_text("Finished")
    for row in ("thinker", "talker", "text received", "audio received"):
        await expect(answer.locator(".timeline")).to_contain_text(row)
    await expect(page.locator("article.user")).to_have_text("<b>What is this?</b>")
    await expect(page.get_by_role("button", name="Stop")).to_be_disabled()  # It has played to the end.
    assert await page.evaluate("heard") == {"seconds": pytest.approx(1), "stopped": 0}

    await page.get_by_role("button", name="Record").click()
    await expect(finish := page.get_by_role("button", name="Finish and send")).to_be_visible()
    await asyncio.sleep(1)
    await finish.click()
    await eventually(lambda: len(service.requests) == 2)
    question, earlier, recording = service.requests[1].messages
    assert isinstance(question.parts[0], Image) and earlier.parts == [TEXT] and service.requests[1].voice == "Nova"
    assert isinstance(recording.parts[0], Audio) and recording.parts[0].seconds > 0.3


async def test_interrupt_and_errors(page, service):
    service.midway = asyncio.Event()
    answer = await send(page, "Hi")
    await page.wait_for_function("heard.seconds > 0")  # Sound plays while the answer is still being written.
    await page.get_by_role("button", name="Stop").click()
    await expect(answer).to_contain_text("Interrupted")
    await eventually(lambda: not service.running)
    assert await page.evaluate("heard.stopped") > 0

    service.midway = StageLost("The talker is gone.")
    await expect((await send(page, "Again")).get_by_role("alert")).to_have_text("The talker is gone.")
    await page.set_input_files("#picker", {"name": "a.wav", "mimeType": "audio/wav", "buffer": b"junk"})
    await expect((await send(page, "Listen")).get_by_role("alert")).to_contain_text("not audio")
    service.midway = None
    await expect(await send(page, "And now?")).to_contain_text("Finished")


async def test_the_keyboard_edits_moves_and_interrupts(page, service):
    service.midway, box = asyncio.Event(), page.get_by_label("Message")
    await box.click()
    for key in ("H", "i", "x", "Backspace", "Shift+Enter", "u", "ArrowLeft", "y", "o", "Tab"):
        await page.keyboard.press(key)
    await expect(box).to_have_value("Hi\nyou")
    await expect(box).not_to_be_focused()
    await box.press("Enter")
    await page.wait_for_function("heard.seconds > 0")
    await page.keyboard.press("Escape")
    await expect(page.locator("article.assistant")).to_contain_text("Interrupted")
    assert service.requests[0].messages[0].parts == ["Hi\nyou"]


@pytest.mark.parametrize("service", [Scripted(inputs=(), abilities=["speech"])])
async def test_a_speech_server_reads_what_is_typed(page, service):
    await expect(await send(page, "Hello there.")).to_contain_text("Finished")
    assert service.requests[0].say == "Hello there." and await page.evaluate("heard.seconds") == pytest.approx(1)
    await expect(page.get_by_role("button", name="Attach")).to_be_hidden()


@pytest.mark.parametrize("service", [Scripted(inputs=["audio"], abilities=["transcription"])])
async def test_a_transcription_server_writes_down_what_is_recorded(page, service):
    await expect(page.get_by_label("Message")).to_be_hidden()
    await page.get_by_role("button", name="Record").click()
    await expect(finish := page.get_by_role("button", name="Finish and send")).to_be_visible()
    await asyncio.sleep(0.5)
    await finish.click()
    await expect(page.locator("article.assistant")).to_contain_text("transcribed")
