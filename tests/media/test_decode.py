import io
import random
import struct
import time
import zlib
from contextlib import suppress

import av
import numpy as np
import PIL.Image
import pytest

from ray_omni.common.errors import BadRequest
from ray_omni.media.decode import decode_audio, decode_image, decode_video
from ray_omni.media.limits import Limits
from tests.media.files import LOSSLESS, LOSSY, Unseekable, audio_file, grey, image_file, pcm16, pitch, tone, video_file

LIMITS = Limits()
TONE = tone(1, 16_000)
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 48_000)
SPECKLES = np.random.default_rng(0).integers(0, 255, (10, 64, 64, 3), np.uint8)


def decode_clip(data, limits=LIMITS):
    return decode_video(data, limits, 2, sound=True)


@pytest.mark.parametrize("kind", LOSSLESS)
@pytest.mark.parametrize("channels", [TONE, np.stack([TONE, TONE])], ids=["mono", "stereo"])
def test_lossless_files_give_the_same_samples(kind, channels):
    audio = decode_audio(audio_file(channels, 16_000, kind), LIMITS)
    assert audio.sample_rate == 16_000
    np.testing.assert_array_equal(audio.samples, pcm16(TONE) / 32768)


@pytest.mark.parametrize("kind", LOSSY)
@pytest.mark.parametrize("seconds", [0.05, 1])
def test_lossy_files_keep_their_length_pitch_and_level(kind, seconds):
    audio = decode_audio(audio_file(tone(seconds, 44_100), 44_100, kind), LIMITS)
    assert seconds - 0.001 <= audio.seconds <= seconds + 0.025  # A codec pads its last frame.
    assert pitch(audio.samples, audio.sample_rate) == pytest.approx(440, abs=1 / seconds)
    assert audio.samples[: round(seconds * audio.sample_rate)].std() == pytest.approx(TONE.std(), rel=0.1)


@pytest.mark.parametrize(("rate", "seconds"), [(8_000, 45), (96_000, 0.05)])
def test_nothing_is_dropped_at_any_rate_or_length(rate, seconds):
    audio = decode_audio(audio_file(tone(seconds, rate), rate, live=True), LIMITS)
    assert (audio.sample_rate, len(audio.samples)) == (rate, rate * seconds)


@pytest.mark.parametrize("gain", [1, 0.9])
def test_a_channel_that_is_wired_the_wrong_way_round_cancels_nothing(gain):
    audio = decode_audio(audio_file(np.stack([TONE, -gain * TONE]), 16_000, "float"), LIMITS)
    np.testing.assert_allclose(audio.samples, (1 + gain) / 2 * TONE, atol=2**-15)


def test_channels_that_only_differ_are_mixed_as_they_are():
    left, right = np.random.default_rng(0).normal(0, 0.1, (2, 8000))
    audio = decode_audio(audio_file(np.stack([left, right - 0.2 * left]), 16_000, "float"), LIMITS)
    np.testing.assert_allclose(audio.samples, (0.8 * left + right) / 2, atol=2**-15)


def test_a_voice_on_one_channel_is_heard():
    audio = decode_audio(audio_file(np.stack([0 * TONE, TONE]), 16_000), LIMITS)
    np.testing.assert_allclose(audio.samples, TONE / 2, atol=1e-4)


def test_joined_mp3_files_of_different_rates_are_heard_to_the_end():
    joined = audio_file(TONE, 16_000, "mp3", live=True) + audio_file(tone(1, 24_000, 880), 24_000, "mp3")
    audio = decode_audio(joined, LIMITS)
    assert audio.seconds >= 2
    assert pitch(audio.samples[-audio.sample_rate // 2 :], audio.sample_rate) == pytest.approx(880, abs=4)


RED = PIL.Image.new("RGB", (8, 4), (255, 0, 0))


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (PIL.Image.new("L", (8, 4), 90), "JPEG", (90, 90, 90)),
        (PIL.Image.new("I;16", (8, 4), 90 * 257), "PNG", (90, 90, 90)),
        (RED.convert("P"), "GIF", (255, 0, 0)),
        (RED.convert("CMYK"), "JPEG", (255, 0, 0)),
        (RED, "WEBP", (255, 0, 0)),
        (PIL.Image.new("RGBA", (8, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (PIL.Image.new("LA", (8, 4), (0, 128)), "PNG", (127, 127, 127)),
    ],
    ids=["grey", "grey16", "palette", "cmyk", "webp", "clear", "half-clear"],
)
def test_images_become_rgb(image, format, colour):
    pixels = decode_image(image_file(image, format), LIMITS).pixels
    np.testing.assert_allclose(pixels, np.broadcast_to(colour, (4, 8, 3)), atol=2)


def lit_on_the_left():
    pixels = grey(0)
    pixels[:, :24] = 255
    return pixels


def test_a_photo_is_turned_upright():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    pixels = decode_image(image_file(lit_on_the_left(), "JPEG", exif=exif), LIMITS).pixels
    assert pixels.shape == (48, 32, 3)
    assert pixels[:16].min() > 200 and pixels[-16:].max() < 50


def test_a_phone_video_is_turned_upright():
    frames = decode_clip(video_file([lit_on_the_left()] * 5, np.arange(5) / 10, rotation=-90)).frames
    assert frames.shape == (1, 48, 32, 3)
    assert frames[0, :16].min() > 200 and frames[0, -16:].max() < 50


@pytest.mark.parametrize("container", ["mp4", "webm"])
def test_a_variable_frame_rate_is_sampled_by_time(container):
    times = [0, 0.1, 0.2, 0.3, 1.5, 1.6, 2.9]
    video = decode_clip(video_file([grey(30 * i) for i in range(7)], times, container=container))
    assert np.rint(video.frames.mean(axis=(1, 2, 3)) / 30).tolist() == [0, 3, 3, 4, 5, 5]
    assert video.fps == 2 and video.sound is None


def test_a_sound_track_is_attached_only_when_asked_for():
    data = video_file([grey(9)] * 10, np.arange(10) / 10, sound=TONE)
    assert decode_video(data, LIMITS, 2).sound is None
    assert pitch(decode_clip(data).sound.samples, 16_000) == pytest.approx(440, abs=1)


def test_frames_are_scaled_to_the_budget():
    data = video_file([grey(9, 64, 96)] * 10, np.arange(10) / 10)
    assert decode_clip(data, Limits(video_pixel_budget=2 * 32 * 48)).frames.shape == (2, 32, 48, 3)


def half(data):
    return data[: len(data) // 2]


@pytest.mark.parametrize(
    ("decode", "data", "cause"),
    [
        (decode_audio, lambda: b"", "not audio"),
        (decode_audio, lambda: b"plain text\n" * 50, "not audio"),
        (decode_audio, lambda: image_file(RED), "not audio"),
        (decode_audio, lambda: audio_file(TONE, 16_000)[:78], "empty"),
        (decode_audio, lambda: half(audio_file(NOISE, 16_000, "flac")), "cut short"),
        (decode_audio, lambda: half(audio_file(NOISE, 16_000, "m4a")), "damaged"),
        (decode_audio, lambda: audio_file(TONE, 16_000, "float")[:-4] + b"\xff" * 4, "not numbers"),
        (decode_audio, lambda: video_file([grey(0)], [0]), "no audio track"),
        (decode_image, lambda: audio_file(TONE, 16_000), "not an image"),
        (decode_image, lambda: half(image_file(SPECKLES[0], "JPEG")), "cut short"),
        (decode_clip, lambda: audio_file(TONE, 16_000), "no video track"),
        (decode_clip, lambda: half(video_file(SPECKLES, range(10))), "damaged"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(decode, data, cause):
    with pytest.raises(BadRequest, match=cause):
        decode(data(), LIMITS)


def test_random_damage_is_decoded_or_refused_and_never_crashes():
    files = [(decode_audio, audio_file(TONE[:4000], 16_000, kind)) for kind in LOSSLESS | LOSSY]
    files += [(decode_image, image_file(SPECKLES[0], format)) for format in ("PNG", "JPEG", "GIF", "BMP")]
    files += [(decode_clip, video_file(SPECKLES[:3], [0, 1, 2], container=name)) for name in ("mp4", "webm")]
    draw = random.Random(0)
    for decode, data in files * 25:
        damaged = bytearray(data)
        for _ in range(4):  # Mostly in the header or the index, at either end.
            damaged[int(draw.gauss(0, 300)) % len(data)] = draw.randrange(256)
        with suppress(BadRequest):
            decode(bytes(damaged), Limits(max_pixels=10**6))


def test_a_playlist_cannot_read_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.wav").write_bytes(audio_file(TONE, 16_000))
    playlist = b"ffconcat version 1.0\nfile secret.wav\n"
    with av.open(io.BytesIO(playlist)) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    with pytest.raises(BadRequest, match="known format"):
        decode_audio(playlist, LIMITS)


@pytest.mark.parametrize(
    ("decode", "limit", "value"),
    [
        (decode_audio, "max_audio_seconds", 0.5),
        (decode_audio, "max_decoded_bytes", 60_000),
        (decode_clip, "max_video_seconds", 0.5),
        (decode_clip, "max_video_frames", 9),
        (decode_clip, "max_video_pixels", 10 * 32 * 48 - 1),
        (decode_clip, "max_pixels", 32 * 48 - 1),
        (decode_clip, "max_decoded_bytes", 70_000),  # The frames fit, and so does the sound, but not both.
    ],
)
def test_a_refusal_names_the_limit(decode, limit, value):
    data = video_file([grey(9)] * 10, np.arange(10) / 10, sound=TONE)
    with pytest.raises(BadRequest, match=f"limits.{limit}"):
        decode(data, Limits(**{limit: value}))


def hours_of_silence():
    """Ten hours, in a file whose header gives no length."""
    file = Unseekable()
    with av.open(file, "w", "flac") as output:
        stream = output.add_stream(
            "flac", 8_000, layout="mono", options={"frame_size": "65535", "compression_level": "0"}
        )
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 65_535), np.int16), format="s16", layout="mono")
        frame.sample_rate = 8_000
        for index in range(4_400):
            frame.pts = index * 65_535
            output.mux(stream.encode(frame))
    return file.getvalue()


def huge_png(side):
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(side * (side // 8 + 1))))


@pytest.mark.parametrize(
    ("decode", "make", "limit"),
    [
        pytest.param(decode_audio, hours_of_silence, "max_audio_seconds", marks=pytest.mark.slow),
        (decode_image, lambda: huge_png(9_000), "max_pixels"),
        (decode_image, lambda: huge_png(20_000), "max_pixels"),
        (decode_clip, lambda: video_file([grey(0)] * 2, [0, 36_000]), "max_video_seconds"),
    ],
    ids=["flac", "png", "larger-png", "mp4"],
)
def test_a_small_file_that_expands_hugely_is_refused_within_a_second(decode, make, limit):
    data = make()
    assert len(data) < 100_000
    began = time.perf_counter()
    with pytest.raises(BadRequest, match=limit):
        decode(data, LIMITS)
    assert time.perf_counter() - began < 1
