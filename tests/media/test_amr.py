"""Voice notes whose encoder sent no sound during pauses."""

import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from ray_omni.common.errors import BadRequest
from ray_omni.media.decode import decode_audio
from ray_omni.media.limits import Limits

NOTE = (Path(__file__).parents[1] / "data/voice_note.amr").read_bytes()


def as_3gp(note, frames_per_packet):
    file = io.BytesIO()
    with av.open(io.BytesIO(note)) as source, av.open(file, "w", "3gp") as output:
        stream = output.add_stream_from_template(source.streams.audio[0], opaque=True)
        frames = [bytes(packet) for packet in source.demux() if packet.size]
        for index in range(0, len(frames), frames_per_packet):
            packet = av.Packet(b"".join(frames[index : index + frames_per_packet]))
            packet.stream = stream
            packet.time_base = Fraction(1, 50)
            packet.pts = packet.dts = index
            packet.duration = frames_per_packet
            output.mux(packet)
    return file.getvalue()


def frame(frame_type, size, intact=True):
    """Any bits are valid speech."""
    return bytes([frame_type << 3 | intact << 2]) + np.random.default_rng(0).bytes(size - 1)


def test_a_note_has_its_true_length_and_its_pauses():
    audio = decode_audio(NOTE, Limits())
    assert (audio.sample_rate, audio.seconds) == (8_000, 10)
    is_loud = np.abs(audio.samples).reshape(10, -1).max(axis=1) > 0.02
    assert np.flatnonzero(is_loud).tolist() == [0, 1, 2, 6, 7]


def test_a_3gp_file_gives_the_same_samples():
    np.testing.assert_array_equal(decode_audio(as_3gp(NOTE, 1), Limits()).samples, decode_audio(NOTE, Limits()).samples)


@pytest.mark.parametrize(
    ("header", "rate", "speech", "pauses"),
    [
        (b"#!AMR\n", 8_000, frame(7, 32), [frame(8, 6), frame(15, 1), frame(7, 32, intact=False)]),
        (b"#!AMR-WB\n", 16_000, frame(8, 61), [frame(9, 6), frame(14, 1), frame(15, 1)]),
    ],
    ids=["narrowband", "wideband"],
)
def test_each_frame_with_no_speech_is_20_ms_of_silence(header, rate, speech, pauses):
    audio = decode_audio(header + 4 * (speech + b"".join(pauses)), Limits())
    assert audio.sample_rate == rate
    assert audio.samples.reshape(-1, rate // 50).any(axis=1).tolist() == 4 * [True, False, False, False]


def test_silence_counts_against_the_limits():
    with pytest.raises(BadRequest, match="max_audio_seconds"):
        decode_audio(NOTE + 100 * frame(15, 1), Limits(max_audio_seconds=11))


def test_frames_of_no_known_type_are_damage():
    with pytest.raises(BadRequest, match="damaged"):
        decode_audio(NOTE + 50 * frame(12, 1), Limits())
