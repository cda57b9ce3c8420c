"""examples/browser_call in headless Chromium: OpenAI's JavaScript SDK, on another origin, with a client secret."""

import shutil

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.api.browser import READING, until
from tests.api.harness import TEXT, eventually, serving
from tests.api.playground_page import LONG, MARKS, button, said
from tests.support.browser_example import example_site

pytestmark = [
    *MARKS,
    pytest.mark.extended,
    pytest.mark.skipif(not (shutil.which("npm") and READING.exists()), reason="needs npm and pocketsphinx-testdata"),
]
TRANSPORTS = pytest.mark.parametrize("transport", ["WebSocket", "WebRTC"])


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, service, monkeypatch):
    monkeypatch.setenv("RAY_OMNI_API_KEY", "another key")
    async with serving(service.with_listener()) as api, example_site(api.url, "another key") as site:
        page = await browser.new_page()
        await page.goto(site)
        yield page
        await page.close()


async def speak(page, turn):
    """The microphone never pauses, so it is muted once the server has heard it."""
    count = "seen.filter(event => event.type === 'input_audio_buffer.speech_started').length"
    await page.evaluate("spy.tracks[0].enabled = true")
    await until(page, f"{count} === {turn}")
    await page.evaluate("spy.tracks[0].enabled = false")
    await until(page, f"seen.filter(event => event.response?.status === 'completed').length === {turn}")


@TRANSPORTS
async def test_it_holds_three_turns_with_an_interruption(page, service, transport):
    await page.get_by_label("Connect by").select_option(label=transport)
    await page.evaluate("""
        window.seen = [];
        document.getElementById("call").addEventListener("click", () => {
          session.on("transport_event", event => seen.push(event));
        });
    """)
    await button(page, "Call").click()
    await expect(page.get_by_role("status")).to_have_text("Connected. Start talking.")
    await speak(page, 1)
    await page.wait_for_timeout(1500)  # The first answer is a second long.
    service.repeats = LONG
    await speak(page, 2)
    await page.wait_for_timeout(1000)
    service.repeats = 1
    await speak(page, 3)

    system, *turns = said(service.requests[-1])
    assert system == ("system", "You are a helpful voice. Be brief.")
    assert turns[0::2] == 3 * [("user", "transcribed")] and turns[1] == ("assistant", TEXT)
    heard = turns[3][1]
    assert (LONG * TEXT).startswith(heard) and 0 < len(heard) < LONG * len(TEXT) / 2
    await expect(page.locator("li.user")).to_have_text(3 * ["transcribed"])
    assert not await page.evaluate("seen.filter(event => event.type === 'error')")
    await button(page, "Hang up").click()
    await eventually(lambda: not service.admission.calls)


@TRANSPORTS
async def test_a_bad_secret_gets_no_call(page, service, transport):
    async def alter(route):
        reply = await (await route.fetch()).json()
        await route.fulfill(json=reply | {"secret": reply["secret"] + "0"})

    await page.route("**/secret", alter)
    await page.get_by_label("Connect by").select_option(label=transport)
    await button(page, "Call").click()
    await expect(page.get_by_role("status")).to_contain_text("The call failed")
    assert not service.prefills and not service.admission.calls
