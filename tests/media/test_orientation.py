"""A video's frames have the orientation and the shape in which a player shows them."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

from ray_omni.common.errors import BadRequest
from ray_omni.media.decode import decode_video
from ray_omni.media.limits import Limits

#: Each quarter has its own brightness, so all eight orientations differ.
STORED = np.kron([[0, 80], [160, 240]], np.ones((16, 24)))[..., None].repeat(3, axis=2).astype(np.uint8)


def still(container="mp4", degrees=0, mirrored=False, pixel_aspect=1):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream("libx264", 10, width=48, height=32, options={"qp": "0"})
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        stream.set_display_rotation(degrees, hflip=mirrored)
        output.mux(stream.encode(av.VideoFrame.from_ndarray(STORED, format="rgb24")) + stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_each_of_the_eight_orientations(container, degrees, mirrored):
    turned = np.rot90(STORED, degrees // 90)
    (frame,) = decode_video(still(container, degrees, mirrored), Limits(), 2).frames
    np.testing.assert_allclose(frame, np.fliplr(turned) if mirrored else turned, atol=3)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize(
    ("pixel_aspect", "degrees", "shape"), [("4/3", 0, (32, 64)), ("1/2", 0, (64, 48)), ("2", 90, (96, 32))]
)
def test_pixels_are_made_square_before_the_picture_is_turned(container, pixel_aspect, degrees, shape):
    (frame,) = decode_video(still(container, degrees, pixel_aspect=pixel_aspect), Limits(), 2).frames
    assert frame.shape[:2] == shape
    corners = np.ix_([0, -1], [0, -1])
    np.testing.assert_allclose(frame[corners], np.rot90(STORED, degrees // 90)[corners], atol=3)


def test_a_stretched_picture_stays_within_the_limits():
    data = still(pixel_aspect=6)
    assert decode_video(data, Limits(video_pixel_budget=16 * 144), 2).frames.shape == (1, 16, 144, 3)
    with pytest.raises(BadRequest, match="max_pixels"):
        decode_video(data, Limits(max_pixels=5_000), 2)
