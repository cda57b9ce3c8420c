import io
import wave

import numpy as np
import pytest

from ray_omni.media.encode import Encoder, encode
from tests.media.files import pitch, play, tone

# Format: container, codec, and the seconds that the codec's framing may add.
FILES = {
    "wav": ("wav", "pcm_s16le", 0),
    "flac": ("flac", "flac", 0),
    "opus": ("ogg", "opus", 0),
    "mp3": ("mp3", "mp3", (1105 + 576) / 24_000),
    "aac": ("aac", "aac", 2 * 1024 / 24_000),
}


def streamed(samples, rate, format, speed=1):
    encoder = Encoder(rate, format, speed)
    return [encoder.push(piece) for piece in np.array_split(samples, 7)] + [encoder.push(last=True)]


@pytest.mark.parametrize("format", FILES)
@pytest.mark.parametrize("rate", [22_050, 24_000])
def test_each_format_decodes_as_itself_with_the_right_length(format, rate):
    samples, (container, codec, padding) = tone(2, rate), FILES[format]
    pieces = streamed(samples, rate, format)
    assert all(pieces[1:-1]), "sound was held back"
    whole_padding = padding if format == "aac" else 0  # A whole mp3 states its padding in its header.
    for data, added in [(encode(samples, rate, format), whole_padding), (b"".join(pieces), padding)]:
        *names, heard_rate, heard = play(data)
        assert names == [container, codec]
        assert 2 <= len(heard) / heard_rate <= 2 + added
        assert pitch(heard, heard_rate) == pytest.approx(440, abs=1)


@pytest.mark.parametrize("rate", [16_000, 22_050, 24_000])
def test_pcm_is_always_24_khz_and_the_same_streamed(rate):
    whole = encode(tone(1, rate), rate, "pcm16")
    assert len(whole) == 2 * 24_000
    assert pitch(np.frombuffer(whole, "<i2"), 24_000) == 440
    assert b"".join(streamed(tone(1, rate), rate, "pcm16")) == whole


def test_samples_are_rounded_to_nearest_and_clipped():
    samples = np.array([0.4, 0.6, -0.6, 32767, 50_000, -50_000]) / 32767
    with wave.open(io.BytesIO(encode(samples, 22_050, "wav"))) as file:
        assert (file.getframerate(), file.getnframes()) == (22_050, 6)
        assert np.frombuffer(file.readframes(6), "<i2").tolist() == [0, 1, -1, 32767, 32767, -32767]


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed):
    whole = encode(tone(4, 24_000), 24_000, "pcm", speed)
    samples = np.frombuffer(whole, "<i2")
    assert len(samples) / 24_000 == pytest.approx(4 / speed, rel=0.03)
    assert pitch(samples, 24_000) == pytest.approx(440, abs=3)
    assert b"".join(streamed(tone(4, 24_000), 24_000, "pcm", speed)) == whole


def test_no_sound_at_all_can_be_encoded():
    files = {format: encode(np.zeros(0), 22_050, format, 2) for format in [*FILES, "pcm"]}
    assert {format: data[:4] for format, data in files.items() if data} == {"wav": b"RIFF", "flac": b"fLaC"}
