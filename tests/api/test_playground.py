"""The page in headless Chromium, with real key presses and a fake microphone. All tests share one browser."""

import asyncio
import re
from dataclasses import replace

import numpy as np
import pytest
from playwright.async_api import expect

from ray_omni.common.errors import Overloaded, StageLost
from ray_omni.media.items import Audio, Image, Video
from ray_omni.pipeline.protocol.events import Started
from tests.api.browser import until
from tests.api.harness import RATE, SPEECH, TEXT, Scripted, eventually, refusal, serving
from tests.api.playground_page import (
    LONG,
    MARKS,
    PNG,
    WAV,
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
from tests.media.files import audio_file, grey, image_file, pitch, play, video_file

pytestmark = MARKS


async def test_only_the_pages_own_files_are_served(service):
    async with serving(service) as api:
        assert "default-src 'self'" in (await api.http.get("/")).headers["content-security-policy"]
        assert (await api.http.get("/playground/main.js")).headers["content-type"].startswith("text/javascript")
        for name in ("__init__.py", "missing.js", "..%2Fapp.py"):
            refusal(await api.http.get(f"/playground/{name}"), 404)


async def test_an_answer_is_heard_replayed_and_saved(page, service):
    await page.get_by_label("Voice").select_option("Nova")
    await attach(page, ("<i>.png", "image/png", PNG))
    await ask(page, "<b>What is this?</b>")
    for row in ("thinker", "talker", "text received", "audio received"):
        await expect(answer(page).locator(".timeline")).to_contain_text(row)
    await expect(page.locator("article.user")).to_have_text("<i>.png<b>What is this?</b>")
    assert said(service.requests[0]) == [("user", "<Image><b>What is this?</b>")]
    assert service.requests[0].voice == "Nova"
    await expect(button(page, "Stop")).to_be_disabled()  # It has played to the end.
    assert await page.evaluate("[spy.seconds, spy.stopped]") == [pytest.approx(1), 0]

    await button(page, "Replay").click()
    assert await page.evaluate("spy.seconds") == pytest.approx(2)
    saved = {}
    for name in ("Save audio", "Save text"):
        async with page.expect_download() as download:
            await button(page, name).click()
        file = await download.value
        saved[file.suggested_filename] = (await file.path()).read_bytes()
    *_, rate, samples = play(saved["answer.wav"])
    assert len(samples) == rate and pitch(samples, rate) == 440 and saved["answer.txt"].decode() == TEXT


async def test_the_keyboard_edits_moves_and_interrupts(page, service):
    service.midway = asyncio.Event()
    await expect(box(page)).to_be_focused()
    for key in ("H", "i", "x", "Backspace", "Shift+Enter", "u", "ArrowLeft", "y", "o", "Tab"):
        await page.keyboard.press(key)
    await expect(box(page)).to_have_value("Hi\nyou")
    await expect(button(page, "Go live")).to_be_focused()
    await box(page).press("Enter")
    await until(page, "spy.seconds > 0")  # Sound plays while the answer is still being written.
    await page.keyboard.press("Escape")
    await expect(answer(page)).to_contain_text("Interrupted")
    await eventually(lambda: not service.running)
    service.midway = None
    await ask(page, "Go on")
    assert said(service.requests[1]) == [("user", "Hi\nyou"), ("assistant", "One twö"), ("user", "Go on")]


async def test_silencing_an_answer_neither_ends_nor_relabels_it(page, service):
    service.repeats = LONG
    await ask(page, "Hi")
    await page.keyboard.press("Escape")
    await expect(button(page, "Stop")).to_be_disabled()
    await expect(answer(page).locator(".note")).to_contain_text("Finished")
    assert await page.evaluate("spy.stopped") > 0

    await page.evaluate("spy.stopped = 0")
    await button(page, "Replay").click()
    await page.get_by_label("Speak").uncheck()
    assert await page.evaluate("spy.stopped") > 0

    await page.get_by_label("Speak").check()
    await page.evaluate("spy.seconds = 0")
    service.repeats, service.midway = 1, asyncio.Event()
    await send(page, "Again")
    await until(page, "spy.seconds > 0")
    await page.get_by_label("Speak").uncheck()
    played = await page.evaluate("spy.seconds")
    service.midway.set()
    await expect(answer(page)).to_contain_text("Finished")
    assert await page.evaluate("spy.seconds") == played
    await ask(page, "Quietly")
    assert not service.requests[-1].speak


async def test_a_question_stopped_before_its_first_word_stays_in_the_conversation(page, service):
    service.before = asyncio.Event()
    await send(page, "First")
    await eventually(lambda: service.running)
    await button(page, "Stop").press("Enter")
    await expect(answer(page)).to_contain_text("Interrupted")
    await expect(box(page)).to_be_focused()
    service.before = None
    await ask(page, "Second")
    assert said(service.requests[1]) == [("user", "First\nSecond")]


async def test_a_bad_file_in_a_stopped_question_does_not_spoil_the_chat(page, service):
    async def stop_on_its_way(name):
        await page.route("**/completions", lambda route: None)  # It never reaches the server.
        await attach(page, (name, "image/png", PNG[:60]))
        async with page.expect_request("**/completions"):
            await send(page, "First")
        await page.keyboard.press("Escape")
        await page.unroute("**/completions")

    await stop_on_its_way("cut.png")
    await send(page, "Second")
    await expect(problem(page)).to_contain_text("cut.png: The image is damaged")
    await button(page, "Send again").click()
    await expect(answer(page)).to_contain_text("Finished")
    assert said(service.requests[0]) == [("user", "First\nSecond")]

    await stop_on_its_way("torn.png")
    await button(page, "Go live").click()
    await expect(problem(page)).to_contain_text("torn.png: The image is damaged")
    await expect(page.locator("article.user", has_text="torn.png")).to_contain_text("no longer sees")


async def test_a_refused_message_returns_to_the_box_and_names_its_file(page, service):
    await attach(page, ("cat.png", "image/png", PNG), ("junk.wav", "audio/wav", b"junk"))
    await send(page, "Listen")
    await expect(problem(page)).to_have_text(re.compile(r"^junk\.wav: The data is not audio"))
    await expect(box(page)).to_have_value("Listen")
    await expect(page.locator("#files button")).to_have_text(["cat.png", "junk.wav"])
    await expect(page.locator("article")).to_have_count(0)

    service.before = Overloaded("The service is full.")
    await button(page, "Remove junk.wav").press("Enter")
    await expect(box(page)).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(problem(page)).to_have_text("The service is full.")
    service.before, service.midway = None, StageLost("The talker is gone.")
    await button(page, "Send again").click()
    await expect(problem(page)).to_have_text("The talker is gone.")
    await expect(answer(page)).to_contain_text("One twö")  # What was answered stays, and so does its question.
    await expect(box(page)).to_have_value("")
    assert said(service.requests[-1]) == [("user", "<Image>Listen")]


async def test_files_are_known_by_their_content(page, service):
    frames, times = [grey(9)] * 5, np.arange(5) / 10
    files = {
        ("voice.webm", "video/webm", audio_file(SPEECH, RATE, "webm")): Audio,
        ("voice.mp4", "video/mp4", audio_file(SPEECH, RATE, "m4a")): Audio,
        ("voice", "application/octet-stream", audio_file(SPEECH, RATE, "mp3")): Audio,
        ("film.webm", "video/webm", video_file(frames, times, container="webm")): Video,
        ("film.m4a", "audio/mp4", video_file(frames, times, sound=SPEECH)): Video,
        ("scan.wav", "audio/wav", image_file(grey(9), "TIFF")): Image,
    }
    await attach(page, ("report.pdf", "application/pdf", b"%PDF-1.7"), ("empty.wav", "audio/wav", b""), *files)
    await expect(problem(page)).to_contain_text("report.pdf was not attached. This model takes only text, audio, im")
    await expect(problem(page)).to_contain_text("empty.wav was not attached. It is empty.")
    await ask(page, "")
    assert [type(part) for part in service.requests[0].messages[0].parts] == list(files.values())
    # A browser cannot show a TIFF, so only its name is left.
    await expect(page.locator("figure", has_text="scan.wav").locator("img")).to_have_count(0)


@pytest.mark.parametrize("service", [Scripted(inputs=["audio"])])
async def test_what_was_heard_in_a_clip_is_shown(page, service):
    await attach(page, ("a.png", "image/png", PNG), ("film.mp4", "video/mp4", video_file([grey(9)], [0], sound=SPEECH)))
    await expect(problem(page)).to_have_text("a.png was not attached. This model takes only text and audio.")
    await ask(page, "")
    await expect(page.locator(".heard")).to_have_text("transcribed")  # The model took the sound directly.

    service.with_listener()
    await page.evaluate(
        """bytes => {
          const dataTransfer = new DataTransfer();
          dataTransfer.items.add(new File([Uint8Array.from(bytes)], "dropped.wav"));
          document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        list(WAV[:2044]),
    )
    await ask(page, "")
    await expect(page.locator(".heard")).to_have_text(["transcribed", "heard"])
    await ask(page, "And?")
    assert said(service.requests[1])[::2] == [("user", "<Audio>")] * 2
    assert said(service.requests[2])[2] == ("user", "heard")  # A listener hears each clip once.


async def test_a_recording_is_sent_or_discarded_and_the_microphone_goes_off(page, service):
    await button(page, "Record").dblclick()
    await expect(page.get_by_role("timer")).to_have_text(re.compile(r"00:(?!00)"))
    await page.evaluate("spy.tracks[0].stop()")  # As if it were unplugged.
    await expect(problem(page)).to_have_text("The microphone stopped. What it recorded is attached.")
    await button(page, "Record").click()
    await expect(page.get_by_role("timer")).to_have_text(re.compile(r"00:(?!00)"))
    await button(page, "Finish and send").dblclick()
    await expect(answer(page)).to_contain_text("Finished")
    assert said(service.requests[0]) == [("user", "<Audio>" * 2)] and await microphones(page) == ["ended"] * 2

    for discard in (button(page, "Discard").click, lambda: page.keyboard.press("Escape")):
        await button(page, "Record").click()
        await expect(button(page, "Finish and send")).to_be_visible()
        await discard()
    await page.evaluate("void (spy.prompt = new Promise(allow => (spy.allow = allow)))")
    await button(page, "Record").click()
    await page.keyboard.press("Enter")
    await button(page, "Discard").click()
    await page.evaluate("spy.allow()")
    await until(page, "spy.tracks.length > 4")
    await ask(page, "Only this")
    assert await microphones(page) == ["ended"] * 5
    assert len(service.requests) == 2 and said(service.requests[1])[-1] == ("user", "Only this")


async def test_a_phone_shows_long_names_and_errors_within_its_screen(page, service):
    await page.set_viewport_size({"width": 320, "height": 568})
    service.repeats, file = LONG, ("holiday" * 30 + ".wav", "audio/wav", WAV)
    await attach(page, file)
    await ask(page, "x" * 50)
    await attach(page, file, ("report" * 30, "application/pdf", b"%PDF-1.7"))
    await expect(problem(page)).to_contain_text("report")
    is_too_wide = "element => element.scrollWidth > element.clientWidth"
    for part in ("html", "main", "form", "#files", "#problem"):
        assert not await page.locator(part).evaluate(is_too_wide), part

    await page.locator("article.user").scroll_into_view_if_needed()
    await page.evaluate("void (spy.prompt = { then: (_, refuse) => refuse(new DOMException('', 'NotAllowedError')) })")
    for name in ("Record", "Go live"):
        await button(page, "Dismiss").click()
        await button(page, name).click()
        await expect(problem(page)).to_contain_text("The microphone is blocked")
        await expect(problem(page)).to_be_in_viewport(ratio=1)
        await expect(button(page, "Send")).to_be_in_viewport(ratio=1)


async def test_a_stopped_server_is_called_that(page, service, network):
    service.midway = asyncio.Event()
    await send(page, "Hi")
    await expect(answer(page)).to_contain_text("One twö")
    network.cut()
    await expect(problem(page)).to_have_text("The connection to the server was lost.")
    await send(page, "Hello?")
    await expect(problem(page)).to_have_text("The server cannot be reached. Check that it is running.")
    await expect(box(page)).to_have_value("Hello?")
    await button(page, "Dismiss").click()
    await button(page, "Go live").click()
    await expect(problem(page)).to_have_text("The server cannot be reached. Check that it is running.")
    assert await microphones(page) == ["ended"]
    network.mend()
    service.midway = None
    await ask(page, "")
    assert said(service.requests[-1])[-1] == ("user", "Hello?")

    await page.route("**/models", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    await page.reload()
    await expect(problem(page)).to_have_text("The server answered with status 502.")
    await button(page, "Try again").click()
    await expect(page.locator("#model")).to_have_text("scripted")


@pytest.mark.parametrize("service", [Scripted(context=12)])
async def test_a_chat_that_has_grown_too_long_gets_advice(page, service):
    await send(page, "a " * 12)
    await expect(problem(page)).to_contain_text("This message is too long. Shorten it")
    await box(page).clear()
    for text in ("First", "Second", "Third"):
        await ask(page, text)
    await send(page, "a " * 12)
    await expect(problem(page)).to_contain_text("This message is too long. Shorten it")
    await expect(page.locator("#remedies")).to_have_text("Dismiss")
    await box(page).clear()
    await send(page, "Fourth")
    await expect(problem(page)).to_contain_text("This chat has grown too long")
    await button(page, "Forget the older half and send").click()
    await expect(page.locator("article.assistant").nth(3)).to_contain_text("Finished")
    assert said(service.requests[-1]) == [("user", "Third"), ("assistant", TEXT), ("user", "Fourth")]
    await expect(page.locator("article", has_text="no longer sees")).to_have_count(4)

    await send(page, "a b c")
    await button(page, "Start a new chat").click()
    await ask(page, "")
    assert said(service.requests[-1]) == [("user", "a b c")]


class Cramped(Scripted):
    """Its context ends three tokens into the answer to one word."""

    def __init__(self):
        super().__init__()
        self.info = replace(self.info, context=4)

    def stream(self, request):
        return super().stream(replace(request, thinker=replace(request.thinker, max_tokens=3)))


@pytest.mark.parametrize("service", [Cramped()])
async def test_an_answer_that_fills_the_context_gets_advice(page):
    await send(page, "Hi")
    await expect(answer(page)).to_contain_text("Reached the length limit")
    await expect(problem(page)).to_contain_text("This chat has grown too long")


async def test_a_screen_reader_hears_an_answer_once_and_never_its_timeline(page):
    await page.evaluate("""() => {
      const isLive = node => (node.closest ? node : node.parentElement).closest(
        "[aria-live], [role=status], [role=alert], [role=log], output");
      window.announced = [];
      const note = ({ target }) => isLive(target) && announced.push(target.textContent);
      new MutationObserver(changes => changes.forEach(note))
        .observe(document.body, { subtree: true, childList: true, characterData: true });
    }""")
    await page.get_by_label("Speak").uncheck()
    await ask(page, "Hi")
    (announced,) = await page.evaluate("announced")
    assert re.fullmatch(rf"{TEXT} Finished in [\d.]+ s\.", announced)


@pytest.mark.parametrize("service", [Scripted(inputs=(), abilities=["speech"])])
async def test_a_speech_server_reads_what_is_typed(page, service):
    await ask(page, "Hello there.")
    assert service.requests[0].say == "Hello there." and await page.evaluate("spy.seconds") == pytest.approx(1)
    await expect(page.locator("form").get_by_role("button")).to_have_text(["Stop", "Send"])
    await expect(answer(page).locator(".timeline")).to_contain_text("talker")


@pytest.mark.parametrize("service", [Scripted(inputs=["audio"], abilities=["transcription"])])
async def test_a_transcription_server_writes_down_what_is_attached(page):
    await expect(box(page)).to_be_hidden()
    await attach(page, ("a.wav", "audio/wav", WAV), ("junk.wav", "audio/wav", b"junk"))
    await button(page, "Send").click()
    await expect(problem(page)).to_have_text(re.compile(r"^junk\.wav: The data is not audio"))
    await button(page, "Remove junk.wav").click()
    await button(page, "Send").click()
    await expect(answer(page)).to_contain_text("transcribed")
    await expect(answer(page).locator(".timeline")).to_contain_text("listener")


async def test_a_phone_shows_the_answer_the_voices_name_and_buttons_for_a_finger(page):
    await resize(page, (360, 640))
    await page.locator("#voice").evaluate(
        "list => list.prepend(new Option('en_GB-northern_english_male-medium', 'Nova', true, true))"
    )
    await ask(page, "Hello")
    await expect(answer(page).locator(".text")).to_be_in_viewport(ratio=1)
    await expect(answer(page).locator(".timeline")).to_be_hidden()
    assert (await page.locator("#voice").bounding_box())["width"] > 320
    for control in await page.locator(":is(button, select, summary):visible").all():
        place = await control.bounding_box()
        assert min(place["width"], place["height"]) >= 44, await control.text_content()
    await page.get_by_text("Timeline").press("Enter")
    await expect(answer(page).locator(".timeline")).to_be_visible()


async def test_a_replay_does_not_mute_the_answer_that_is_coming(page, service):
    await ask(page, "First")
    service.midway = asyncio.Event()
    await send(page, "Second")
    await expect(page.locator("article.assistant").nth(1)).to_contain_text("One twö")
    await button(page, "Replay").press("Enter")
    await page.evaluate("spy.seconds = 0")
    service.midway.set()
    await expect(answer(page)).to_contain_text("Finished")
    assert await page.evaluate("spy.seconds") == pytest.approx(0.6, abs=0.05)


async def test_esc_stops_a_sent_clip(page):
    await attach(page, ("long.wav", "audio/wav", audio_file(np.tile(SPEECH, 40), RATE)))
    await ask(page, "Listen")
    await expect(button(page, "Stop")).to_be_disabled()
    await page.locator("audio").click(position={"x": 25, "y": 27})  # The player's own button.
    await expect(button(page, "Stop")).to_be_enabled()
    await page.keyboard.press("Escape")
    await until(page, "document.querySelector('audio').paused")


class Deaf(Scripted):
    async def stream(self, request):
        async for event in super().stream(request):
            yield replace(event, transcripts=[""]) if isinstance(event, Started) else event


@pytest.mark.parametrize(("service", "samples"), [(Scripted(), 0 * SPEECH), (Deaf().with_listener(), SPEECH)])
async def test_a_clip_with_no_words_is_no_question(page, service, samples):
    await attach(page, ("clip.wav", "audio/wav", audio_file(samples, RATE)))
    await send(page, "")
    await expect(problem(page)).to_contain_text("No words were heard")
    assert not await page.locator("article").count() and await page.evaluate("spy.seconds") == 0


async def test_the_key_can_be_given_in_the_address(browser, network):
    async with await browser.browser.new_page() as page:  # This one has not been told the key.
        await page.goto(network.url.replace("//", "//me:sesame@"))
        await expect(page.locator("body")).to_have_css("display", "flex")
        await button(page, "Go live").click()
        await expect(page.get_by_role("status")).to_have_text("Live. Start talking.")


async def test_sound_is_resampled_and_timed_from_the_end_of_the_voice(page):
    found = await page.evaluate("""async () => {
      // Half a second of tone and then faint hum, from a microphone at 44.1 kHz.
      const context = new OfflineAudioContext(1, 48000, 44100), frames = [];
      await context.audioWorklet.addModule("playground/capture-worklet.js");
      const worklet = new AudioWorkletNode(context, "capture", { processorOptions: { rate: 24000 } });
      const volume = new GainNode(context, { gain: 0.5 }), tone = new OscillatorNode(context, { frequency: 440 });
      volume.gain.setValueAtTime(0.04, 0.5);
      tone.connect(volume).connect(worklet).connect(context.destination);
      tone.start();
      await new Promise(resolve => {
        worklet.port.onmessage = ({ data }) => frames.push(data) === 50 && resolve();
        context.startRendering();
      });
      const clock = new (await import("/playground/voice-clock.js")).VoiceClock();
      frames.forEach(frame => clock.note(frame));
      const ends = [clock.voiceEnd(0, 700), clock.voiceEnd(0, 1000), clock.voiceEnd(600, 1000)];
      return { ends, samples: frames.slice(0, 25).flatMap(frame => [...frame.samples]) };
    }""")
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(12_000) / 24_000)
    np.testing.assert_allclose(np.array(found["samples"]) / 32767, tone, atol=0.02)
    assert found["ends"] == [pytest.approx(0.5, abs=0.005)] * 2 + [None]


async def test_a_turns_timeline_takes_early_and_missing_marks(page):
    stages = {
        "listener": {"start_s": -0.5, "end_s": 0.25},
        "thinker": {"start_s": 0.25, "first_output_s": 0.4, "end_s": 9},
        "talker": {"start_s": 0.3},
        "vocoder": {},
    }
    await page.evaluate(
        """async timings => {
          const { drawTimeline } = await import("/playground/timeline.js");
          drawTimeline(document.querySelector("#log"), { "audio played": [0.75] }, timings, true);
        }""",
        {"stages": stages, "turn_end_s": 0.5},
    )
    rows = {"silence": "0.00 to 0.50 s", "listener": "-0.50 to 0.25 s", "thinker": "0.25 to 0.40 s"}
    rows |= {"talker": "from 0.30 s", "audio played": "from 0.75 s"}
    await expect(page.locator("#log span")).to_have_text([text for row in rows.items() for text in row])
    starts = await page.locator(".track i:first-child").evaluate_all("bars => bars.map(b => parseFloat(b.style.left))")
    assert starts == pytest.approx([100 * (at + 0.5) / 1.35 for at in (0, -0.5, 0.25, 0.3, 0.75)], abs=0.1)


#: Says what a page can do with the API at `url`: read a reply that needs a preflight, and open a WebSocket.
TRY_THE_API = """async url => {
  const headers = { "Content-Type": "application/json", Authorization: "Bearer unused", "X-Request-Id": "mine" };
  const body = JSON.stringify({ messages: [{ role: "user", content: "Hi" }] });
  const route = `${url}/v1/chat/completions`;
  await fetch(route, { method: "POST", mode: "no-cors", body });
  const reply = await fetch(route, { method: "POST", headers, body }).catch(() => null);
  const socket = new WebSocket(`${url.replace("http", "ws")}/v1/realtime`);
  const opened = await new Promise(end => (socket.onmessage = socket.onerror = event => end(event.type === "message")));
  socket.close();
  return [reply?.ok ? reply.headers.get("X-Request-Id") : null, opened];
}"""


async def test_with_no_key_only_its_own_page_and_allowed_sites_can_use_it(browser, service):
    page = await browser.new_page()
    async with serving(Scripted(), allow_anonymous=True) as sites:
        site = sites.url.replace("127.0.0.1", "{}.test").format
        async with serving(service, allow_anonymous=True, allowed_origins=site("friend")) as api:
            await page.goto(f"{site('stranger')}/health")
            assert await page.evaluate(TRY_THE_API, api.url) == [None, False]
            assert not service.requests
            await page.goto(f"{site('friend')}/health")
            assert await page.evaluate(TRY_THE_API, api.url) == ["mine", True]
            own = api.url.replace("127.0.0.1", "omni.test")
            await page.goto(own)
            await expect(page.locator("#model")).to_have_text("scripted")
            assert await page.evaluate(TRY_THE_API, own) == ["mine", True]
            await page.close()
