"""Headless Chromium with a fake microphone, and a network that a test can cut."""

import asyncio
import shutil
import wave
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from playwright.async_api import async_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
#: A person reading, from Debian's pocketsphinx-testdata.
READING = Path("/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0870.wav")

#: Chromium reads only the last such list, so this takes the place of Playwright's.
_DISABLED_FEATURES = [
    # These would announce this machine's addresses to the local network, look for devices on it, or call out.
    *("WebRtcHideLocalIpsWithMdns", "MediaRouter", "OptimizationHints", "NetworkTimeServiceQuerying"),
    # Each window would load its address bar's suggestions as a page, which costs more than the playground does.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup"),
]
_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"),
    *("--disable-gpu", "--disable-quic"),
    # Names under .test stand in for other sites. They lead to this machine, and no other name leads anywhere.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    f"--disable-features={','.join(_DISABLED_FEATURES)}",
    "--allow-loopback-in-peer-connection",
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
]
# Notes the sounds that the page starts and stops, the microphones that it opens, and its WebSocket events.
# While `prompt` is a promise, the microphone waits for it, as it would for the user's permission.
_SPY = """
window.spy = { seconds: 0, stopped: 0, tracks: [], sent: [], prompt: null };
const { start, stop } = AudioBufferSourceNode.prototype, { getUserMedia } = MediaDevices.prototype;
AudioBufferSourceNode.prototype.start = function (at) { spy.seconds += this.buffer.duration; start.call(this, at); };
AudioBufferSourceNode.prototype.stop = function () { spy.stopped++; stop.call(this); };
MediaDevices.prototype.getUserMedia = async function (wanted) {
  await spy.prompt;
  const stream = await getUserMedia.call(this, wanted);
  spy.tracks.push(...stream.getTracks());
  return stream;
};
const { send } = WebSocket.prototype;
WebSocket.prototype.send = function (data) {
  if (!data.includes("input_audio_buffer.append")) spy.sent.push(JSON.parse(data));
  send.call(this, data);
};
"""


def _microphone_flags(file):
    if not READING.exists():
        return []
    with wave.open(str(READING)) as source, wave.open(str(file), "wb") as speech:
        speech.setparams(source.getparams())
        source.setpos(source.getframerate() // 4)
        speech.writeframes(source.readframes(6 * source.getframerate()))
    return [f"--use-file-for-fake-audio-capture={file}"]


@asynccontextmanager
async def chromium(folder, **options):
    """A browser context. Its microphone speaks without a pause, so a turn ends only when the test mutes it."""
    flags = _FLAGS + _microphone_flags(folder / "speech.wav")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        context = await browser.new_context(**options)
        await context.add_init_script(_SPY)
        yield context
        await browser.close()


async def until(page, condition):
    """Playwright's own wait needs `eval`, which the page's security policy forbids."""
    async with asyncio.timeout(30):
        while not await page.evaluate(condition):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


class Network:
    """Relays connections to a server on loopback. While it is cut, the server looks stopped."""

    def __init__(self, url):
        self._port, self._writers, self._is_cut = int(url.rpartition(":")[2]), set(), False
        self.server_url = url
        self._passes = asyncio.Event()
        self._passes.set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()

    def cut(self):
        self._is_cut = True
        self._passes.set()
        for writer in self._writers:
            writer.transport.abort()

    def go_silent(self):
        """Nothing more passes, and no connection is closed."""
        self._passes.clear()

    def mend(self):
        self._passes.set()
        self._is_cut = False

    async def _relay(self, reader, writer):
        if self._is_cut:
            return writer.transport.abort()
        self._writers.add(writer)
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._copy(reader, server_writer), self._copy(server_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                await self._passes.wait()
                writer.write(data)
                await writer.drain()
        writer.close()
