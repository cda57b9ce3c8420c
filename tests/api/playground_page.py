"""What the playground's tests do on the page, and look for there."""

import pytest
from playwright.async_api import expect

from tests.api.browser import CHROMIUM
from tests.api.harness import RATE, SPEECH
from tests.media.files import audio_file, grey, image_file

MARKS = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]
expect.set_options(timeout=30_000)

WAV, PNG = audio_file(SPEECH, RATE), image_file(grey(9))
#: Enough repeats that an answer is still playing when the test goes on, however slow the machine.
LONG = 60
SIZES = pytest.mark.parametrize("size", [(1280, 720), (360, 640)], ids=["desktop", "phone"])


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message")


def problem(page):
    return page.get_by_role("alert")


def answer(page):
    return page.locator("article.assistant").last


def said(request):
    """Each message's role and text, with the type of each media part in its place."""
    name = lambda part: part if isinstance(part, str) else f"<{type(part).__name__}>"  # noqa: E731
    return [(message.role, "".join(map(name, message.parts))) for message in request.messages]


async def send(page, text):
    await box(page).focus()
    await page.keyboard.type(text)
    await page.keyboard.press("Enter")


async def ask(page, text):
    """Sends the text, and waits for the whole answer."""
    count = await page.locator("article.assistant").count()
    await send(page, text)
    await expect(page.locator("article.assistant").nth(count)).to_contain_text("Finished")


async def attach(page, *files):
    """Each file is its name, the type that a browser gives that name, and its bytes."""
    files = [dict(zip(("name", "mimeType", "buffer"), file, strict=True)) for file in files]
    await page.set_input_files("#picker", files)


async def microphones(page):
    return await page.evaluate("spy.tracks.map(track => track.readyState)")


async def resize(page, size):
    await page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
