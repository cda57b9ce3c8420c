"""Sound and picture keep the times at which a player gives them."""

import io
import re
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest

from ray_omni.common.errors import BadRequest
from ray_omni.media.decode import decode_audio, decode_video
from ray_omni.media.files import UNLIMITED
from ray_omni.media.gaps import Gaps
from ray_omni.media.limits import Limits
from tests.media.files import grey, play, tone
from tests.media.movies import CODECS, RATE, STEP, movie, without

LIMITS = Limits()
VIDEO_CONTAINERS = [name for name in CODECS if name != "ogg"]
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov+delay_moov"}
#: Some muxers start their clock up to one packet of codec priming before the sound, and that is 64 ms of AAC here.
PRIMING_S = 0.1


def beeps(seconds, *starts):
    samples = np.zeros(seconds * RATE, np.float32)
    for start in starts:
        samples[round(start * RATE) :][: RATE // 5] = tone(0.2, RATE)
    return samples


def assert_beeps(audio, expected, tolerance=PRIMING_S):
    loud = np.flatnonzero(np.abs(audio.samples) > 0.2) / audio.sample_rate
    assert loud[np.diff(loud, prepend=-1) > 0.1].tolist() == pytest.approx(expected, abs=tolerance)


def seconds_shown(video):
    return np.rint(video.frames.mean(axis=(1, 2, 3)) / STEP).tolist()


@pytest.mark.parametrize("container", CODECS)
def test_a_clean_file_gets_no_silence(container):
    data = movie(container, beeps(3, 1), picture=range(3) if container in VIDEO_CONTAINERS else None)
    np.testing.assert_array_equal(decode_audio(data, LIMITS).samples, play(data)[3].clip(-1, 1))


@pytest.mark.parametrize(("container", "options"), [*((name, None) for name in VIDEO_CONTAINERS), ("mp4", FRAGMENTED)])
def test_late_sound_and_lost_packets_keep_the_videos_times(container, options):
    data = movie(container, beeps(9, 0.5, 4, 8), sound_at=4, picture=range(13), retime=without(5, 11), options=options)
    assert_beeps(decode_audio(data, LIMITS), [4.5, 12])
    video = decode_video(data, LIMITS, 1, sound=True)
    assert_beeps(video.sound, [4.5, 12])
    assert seconds_shown(video) == list(range(13))


@pytest.mark.parametrize("container", ["mpegts", "mpeg", "flv"])
def test_a_track_that_no_header_describes_is_found_however_late(container):
    assert_beeps(decode_audio(movie(container, beeps(2, 1), sound_at=30, picture=range(32)), LIMITS), [31])


@pytest.mark.parametrize("container", VIDEO_CONTAINERS)
def test_a_picture_that_starts_after_its_sound_waits_for_its_time(container):
    video = decode_video(movie(container, beeps(5, 1, 4), picture=range(2, 5)), LIMITS, 0.8, sound=True)
    assert_beeps(video.sound, [1, 4])
    assert seconds_shown(video) == [0, 0, 0, 1]  # These are at 0, 1.25, 2.5 and 3.75 s.


@pytest.mark.parametrize("container", CODECS)
def test_a_clock_that_starts_late_adds_nothing(container):
    alone = decode_audio(movie(container, beeps(4, 0.5, 3), sound_at=5000, retime=without(5001, 5002.5)), LIMITS)
    assert_beeps(alone, [0.5, 3])
    if container in VIDEO_CONTAINERS:
        data = movie(container, beeps(2, 1), sound_at=5000, picture=range(5000, 5002))
        video = decode_video(data, LIMITS, 1, sound=True)
        assert_beeps(video.sound, [1])
        assert seconds_shown(video) == [0, 1]


@pytest.mark.parametrize("container", ["mpegts", "mpeg"])
@pytest.mark.parametrize("clock", [0, 100, 5000], ids=["back", "same", "forward"])
def test_joined_recordings_follow_each_other(container, clock):
    first = movie(container, beeps(2, 1), sound_at=100, picture=range(100, 102))
    second = movie(container, beeps(2, 1), sound_at=clock + 3, picture=range(clock, clock + 5))
    video = decode_video(first + second, LIMITS, 0.7, sound=True)
    assert_beeps(video.sound, [1, 6], 2 * PRIMING_S)
    assert seconds_shown(video) == [0, 1, 0, 2, 3]  # These are at 0, 1.4, 2.9, 4.3 and 5.7 s.


def test_a_variable_frame_rate_is_not_a_join():
    """These frames are stored out of order, so their presentation times go back."""
    file = io.BytesIO()
    with av.open(file, "w", "mpegts") as output:
        stream = output.add_stream("libx264", 10, width=48, height=32, options={"x264-params": "b-adapt=0:scenecut=0"})
        for second in (0, 1, 3, 4, 7, 8, 9, 12):
            frame = av.VideoFrame.from_ndarray(grey(STEP * second), format="rgb24")
            frame.pts = 10 * second
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    assert seconds_shown(decode_video(file.getvalue(), LIMITS, 1))[:12] == [0, 1, 1, 3, 4, 4, 4, 7, 8, 9, 9, 9]


def test_one_damaged_timestamp_is_not_a_join():
    data = bytearray(movie("mpegts", beeps(4, 0.5, 3.5), picture=range(4)))
    headers = [found.start() for found in re.finditer(b"\0\0\1\xc0", data)]
    data[headers[len(headers) // 2] + 10] ^= 0x10  # This bit of an audio packet's timestamp is worth 746 s.
    video = decode_video(bytes(data), LIMITS, 1, sound=True)
    assert_beeps(video.sound, [0.5, 3.5])
    assert seconds_shown(video) == [0, 1, 2, 3]


def test_joined_ogg_files_follow_each_other():
    joined = b"".join(movie("ogg", beeps(2, 1), sound_at=start) for start in (0, 0, 5000))
    assert_beeps(decode_audio(joined, LIMITS), [1, 3, 5])


def filled(times):
    """One character for each tenth of a second: # for a frame with one of these timestamps, and . for silence."""
    frames = []
    for time in times:
        frame = av.AudioFrame(format="flt", layout="mono", samples=100)
        frame.sample_rate = 1000
        frame.time_base = Fraction(1, 1000)
        frame.pts = None if time is None else round(time * 1000)
        frames.append(frame)
    gaps = Gaps(origin=0)
    samples = np.ones(100 * len(list(gaps.watch(frames))))
    return "".join(
        "#" if sample else "." for sample in np.concatenate(list(gaps.fill(np.array_split(samples, 7), 1000)))[50::100]
    )


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        pytest.param([0.03, 0.05, 0.29, 0.3], "####", id="jitter"),
        pytest.param([0, 0.16, 0.32, 0.48, 0.64], "##.##.#", id="small losses add up"),
        pytest.param([0.2, 0.3, 900, 900.1, 0.6, 0.9], "..#####..#", id="a stray jump forward"),
        pytest.param([0.2, *np.arange(3, 14) / 10, -900, 1.5], ".." + 14 * "#", id="a stray jump back"),
        pytest.param([0, 0.1, 0, 0.1], "####", id="overlap"),
        pytest.param([0, None, 0.5], "##...#", id="no timestamp"),
    ],
)
def test_only_a_lasting_jump_is_a_gap(times, expected):
    assert filled(times) == expected


@pytest.mark.parametrize(
    ("jump", "limits", "cause"),
    [
        (10**6, LIMITS, "max_audio_seconds"),
        (1000, Limits(max_decoded_bytes=10**7), "max_decoded_bytes"),
        (10**6, UNLIMITED, "timestamps"),
    ],
)
def test_a_huge_gap_is_refused_before_it_takes_memory(jump, limits, cause):
    data = movie("matroska", beeps(2), picture=range(1), retime=lambda time: time + jump * (time > 1))
    tracemalloc.start()
    try:
        with pytest.raises(BadRequest, match=cause):
            decode_audio(data, limits)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_stream_is_not_scanned_far_past_the_limits():
    data = movie("mpegts", beeps(2), picture=range(2))
    with pytest.raises(BadRequest, match="file is too long"):
        decode_video(data, Limits(max_audio_seconds=0.01, max_video_seconds=0.01, max_video_frames=1), 2)


@pytest.mark.parametrize("decode", [decode_audio, lambda data, limits: decode_video(data, limits, 2)])
def test_an_mp4_that_was_cut_is_refused_even_if_its_sound_starts_late(decode):
    # This layout has the index in front, and keeps the packets after it.
    options = {"movflags": "empty_moov+delay_moov", "frag_duration": str(10**9), "frag_interleave": "1"}
    data = movie("mp4", beeps(3, 1), sound_at=7, picture=range(10), options=options)
    with av.open(io.BytesIO(data)) as container:
        cut = next(packet.pos for packet in container.demux(audio=0) if packet.pts * packet.time_base > 8)
    decode(data, LIMITS)
    with pytest.raises(BadRequest, match="The file is cut short"):
        decode(data[:cut], LIMITS)
