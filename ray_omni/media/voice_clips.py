"""The clips that voices are cloned from."""

import hashlib
from dataclasses import dataclass

import numpy as np

from ray_omni.common.errors import BadRequest
from ray_omni.media.items import Audio

_SHORTEST_S = 1
LONGEST_S = 30


@dataclass(frozen=True)
class VoiceClip:
    audio: Audio
    transcript: str
    digest: bytes


def check_clip(audio: Audio) -> None:
    if not _SHORTEST_S <= round(audio.seconds, 1) <= LONGEST_S:
        fault = f"too {'short' if audio.seconds < _SHORTEST_S else 'long'}, at {audio.seconds:.1f} s"
        raise BadRequest(f"The clip is {fault}. It must be {_SHORTEST_S} to {LONGEST_S} s long.", "ref_audio")
    if audio.is_wordless:
        raise BadRequest("The clip is silent, so it has no voice to clone.", "ref_audio")


def checked_clip(audio: Audio, transcript: str = "") -> VoiceClip:
    check_clip(audio)
    data = np.ascontiguousarray(audio.samples, np.float32).tobytes()
    return VoiceClip(audio, transcript.strip(), hashlib.blake2b(data + b"%d" % audio.sample_rate).digest())
