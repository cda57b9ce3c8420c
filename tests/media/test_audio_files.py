import numpy as np
import pytest

from ray_omni import Audio, BadRequest
from tests.media.files import tone

CLIP = Audio(tone(0.5, 22_050), 22_050)


@pytest.mark.parametrize("name", ["a.wav", "b.FLAC"])
def test_a_lossless_file_gives_the_samples_back(tmp_path, name):
    CLIP.save(tmp_path / name)
    loaded = Audio.load(str(tmp_path / name))
    assert loaded.sample_rate == 22_050 and np.abs(loaded.samples - CLIP.samples).max() < 1e-4


@pytest.mark.parametrize("rate", [7_000, 22_050, 96_000])
@pytest.mark.parametrize("extension", ["mp3", "aac", "opus", "ogg"])
def test_a_lossy_file_keeps_the_pitch_at_any_rate(tmp_path, extension, rate):
    def pitch(audio):
        return np.abs(np.fft.rfft(audio.samples, audio.sample_rate)).argmax()

    Audio(tone(0.5, rate).astype(np.float64), rate).save(path := tmp_path / f"a.{extension}")
    assert pitch(Audio.load(path)) == pytest.approx(pitch(CLIP), abs=1)


def test_a_wrong_file_is_named_and_left_as_it_is(tmp_path):
    (path := tmp_path / "notes.txt").write_text("Mine")
    for use in Audio.load, CLIP.save:
        with pytest.raises(BadRequest, match=r"notes\.txt: "):
            use(path)
    assert path.read_text() == "Mine"
    with pytest.raises(FileNotFoundError):
        Audio.load(tmp_path / "absent.wav")
