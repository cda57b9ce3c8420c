"""The person on the line, for each library's script in this folder. They run with the libraries' packages alone.

A script takes a folder that has the caller's clips, and leaves in it a report and the sound of each call. It forces the
call of its tool, unless a second argument says "auto".
"""

import asyncio
import json
import logging
import os
import sys
import time
import traceback
from pathlib import Path

FOLDER = Path(sys.argv[1])
IS_FORCED = sys.argv[2:] != ["auto"]
INSTRUCTIONS = "Answer in one short sentence."
RESULT = "It is noon."
FRAME_S = 0.04
#: It only ends a call that has failed.
_PATIENCE_S = 240

#: What went wrong in any call, by the library's own account.
errors = []


def _keep_to_loopback(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0] if event == "socket.connect" else None
    if host not in (None, "127.0.0.1", b"127.0.0.1"):
        errors.append(f"The library wanted to reach {host}.")
        raise PermissionError(errors[-1])


class _Errors(logging.Handler):
    def emit(self, record):
        errors.append(self.format(record))


sys.addaudithook(_keep_to_loopback)
logging.basicConfig(handlers=[_Errors(logging.ERROR), logging.StreamHandler()])


class Caller:
    def __init__(self, name, rate):
        self.name, self.rate = name, rate
        #: In order: "tool", "sound" as an answer begins, and "played" or "interrupted" as it ends.
        self.events = []
        #: What the library took the caller to say, and what it took the agent to say.
        self.heard, self.said = [], []
        #: The sound of the answer that is playing, and of each that played to its end.
        self._playing, self._played = None, []
        self._unsent = b""
        self._changed = asyncio.Event()
        #: While this is clear the loudspeaker lags, so an answer is sure to be playing when the caller breaks in.
        self.may_play = asyncio.Event()
        self.may_play.set()

    async def microphone(self):
        """The next frame, at a microphone's pace."""
        await asyncio.sleep(FRAME_S)
        size = 2 * round(self.rate * FRAME_S)
        frame, self._unsent = self._unsent[:size], self._unsent[size:]
        return frame.ljust(size, b"\0")

    def play(self, pcm):
        if self._playing is None:
            self._playing = bytearray()
            self.note("sound")
        self._playing += pcm

    def stop_playing(self, interrupted):
        if self._playing is not None:
            self._played += [] if interrupted else [self._playing]
            self._playing = None
            self.note("interrupted" if interrupted else "played")
            self.may_play.set()

    def note(self, event):
        if self.events[-1:] != ["tool"] or event != "tool":  # A model that must call may do so several times.
            self.events.append(event)
        self._changed.set()

    async def converse(self, agent_opens=False):
        """Three turns, of which the third interrupts the answer to the second. The first answer needs the tool."""
        if not IS_FORCED:
            return await self._converse_under_auto(agent_opens)
        if not agent_opens:
            self._say("time")
        await self._until("tool", "sound", "played")
        if agent_opens:
            self._say("time")
            await self._until("sound", "played")
        self.may_play.clear()
        self._say("week")
        await self._until("sound")
        self._say("france")
        await self._until("interrupted", "sound", "played")

    async def _converse_under_auto(self, agent_opens):
        """Only the question about the time needs the tool."""
        if not agent_opens:
            self._say("hello")
            await self._until("sound", "played")
            self._say("time")
        await self._until("tool", "sound", "played")
        self._say("thanks")
        await self._until("sound", "played")

    def _say(self, clip):
        self._unsent += (FOLDER / f"{clip}-{self.rate}.pcm").read_bytes()

    async def _until(self, *events):
        start = len(self.events)
        while True:
            rest = iter(self.events[start:])
            if all(event in rest for event in events):
                return
            self._changed.clear()
            await self._changed.wait()

    def report(self):
        for index, sound in enumerate(self._played):
            (FOLDER / f"{self.name}-{index}.pcm").write_bytes(sound)
        return {"events": self.events, "heard": self.heard, "said": self.said}


def run(rate, **calls):
    """Hold these calls at once, until all end or one has an error. Each is an async function of a `Caller`."""

    async def hold(call, caller):
        try:
            await call(caller)
        except Exception:
            errors.append(f"{caller.name}: {traceback.format_exc()}")

    async def hold_all():
        callers, deadline = [Caller(name, rate) for name in calls], time.monotonic() + _PATIENCE_S
        going = {asyncio.create_task(hold(calls[caller.name], caller)) for caller in callers}
        while going and not errors:
            _, going = await asyncio.wait(going, timeout=0.1)
            if time.monotonic() > deadline:
                errors.append("A call did not end.")
        reports = {caller.name: caller.report() for caller in callers}
        (FOLDER / "report.json").write_text(json.dumps({"errors": errors, **reports}))
        os._exit(0)  # After an error, a library's tasks may never end.

    asyncio.run(hold_all())
