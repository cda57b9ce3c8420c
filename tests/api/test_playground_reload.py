"""What the playground keeps through a reload."""

import re

import pytest
from playwright.async_api import expect

from tests.api.browser import until
from tests.api.harness import TEXT
from tests.api.playground_page import MARKS, PNG, SIZES, WAV, ask, attach, box, button, resize, said

pytestmark = MARKS

#: Holds the page's database for a second, as a slow disk would. Whatever the page writes meanwhile has to wait.
SLOW_DISK = """() => new Promise(held => {
  indexedDB.open("ray-omni-playground").onsuccess = ({ target }) => {
    const files = target.result.transaction("files", "readwrite").objectStore("files");
    const end = performance.now() + 1000;
    const hold = () => performance.now() < end && (files.count().onsuccess = hold);
    hold();
    held();
  };
})"""
STORED_FILES = """new Promise(counted => {
  indexedDB.open("ray-omni-playground").onsuccess = ({ target }) => {
    target.result.transaction("files").objectStore("files").count().onsuccess = event => counted(event.target.result);
  };
})"""


@SIZES
async def test_a_reload_keeps_the_chat_and_the_draft_until_a_new_chat(page, service, size):
    await resize(page, size)
    await attach(page, ("a.png", "image/png", PNG))
    await ask(page, "<b>First</b>")
    await attach(page, ("b.wav", "audio/wav", WAV))
    await expect(page.locator("#files")).to_have_text("b.wav")
    await page.keyboard.type("Half a")
    await page.reload()
    await expect(page.locator("article")).to_have_text(["a.png<b>First</b>", re.compile("^One twö")])
    await expect(box(page)).to_have_value("Half a")
    await expect(page.locator("#model")).to_have_text("scripted")
    await ask(page, " thought")
    assert said(service.requests[-1]) == [
        ("user", "<Image><b>First</b>"),
        ("assistant", TEXT),
        ("user", "<Audio>Half a thought"),
    ]
    await button(page, "New chat").click()
    await page.reload()
    await expect(page.locator("#hint")).to_contain_text("Type, record")


async def test_a_file_that_was_just_attached_or_sent_outlasts_a_reload_on_a_slow_disk(page, service):
    await page.evaluate(SLOW_DISK)
    await attach(page, ("a.wav", "audio/wav", WAV))
    await expect(page.locator("#files")).to_have_text("a.wav")
    await page.reload()
    await expect(page.locator("#files")).to_have_text("a.wav")

    await expect(page.locator("#model")).to_have_text("scripted")
    await page.evaluate(SLOW_DISK)
    await ask(page, "Listen")
    await page.reload()
    await expect(page.locator("article.user figcaption")).to_have_text("a.wav")


async def test_a_file_leaves_the_database_with_its_chip_or_its_chat(page):
    before = await page.evaluate(STORED_FILES)
    await attach(page, ("a.png", "image/png", PNG), ("b.wav", "audio/wav", WAV))
    await button(page, "Remove b.wav").click()
    await ask(page, "Look")
    await until(page, f"{STORED_FILES}.then(count => count === {before + 1})")
    await button(page, "New chat").click()
    await until(page, f"{STORED_FILES}.then(count => count === {before})")
    assert await page.evaluate(STORED_FILES) == before


@pytest.mark.parametrize("refused", ["indexedDB.open", "IDBObjectStore.prototype.put"])
async def test_a_file_that_cannot_be_stored_is_still_sent(page, service, refused):
    await page.add_init_script(f"{refused} = () => {{ throw new DOMException('Refused'); }};")
    await page.reload()
    await expect(page.locator("#model")).to_have_text("scripted")
    await attach(page, ("a.png", "image/png", PNG))
    await ask(page, "Look")
    assert said(service.requests[0]) == [("user", "<Image>Look")]
    await page.reload()
    await expect(page.locator("article.user")).to_have_text("[a.png]Look")
