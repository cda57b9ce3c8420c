"""Pipecat, LiveKit and the Agents SDK each hold calls in which the model must choose its tool by itself."""

import tempfile
from pathlib import Path

from tests.support.agent_calls import LIBRARIES, hold_calls


def report(url: str, title: str) -> None:
    for library in LIBRARIES:
        with tempfile.TemporaryDirectory() as folder:
            found = hold_calls(library, f"{url}/v1", Path(folder), "auto")
        for way in "realtime", "pipeline":
            call = found[way]
            is_right = not found["errors"] and call["events"].count("tool") == 1 and call["events"][-1] == "played"
            print(f"{title}, {library}, {way}: {'finished' if is_right else 'FAILED'} {call}", flush=True)
        for error in found["errors"]:
            print(error)
