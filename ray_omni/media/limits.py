"""The `limits:` config key. docs/limits.md explains each."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from ray_omni.common.errors import BadRequest
from ray_omni.common.section import Section


class Limits(Section):
    #: An HTTP request's body, or one WebSocket message.
    max_body_bytes: PositiveInt = 64 * 2**20
    #: A text to read aloud: about three and a half hours of speech.
    max_speech_characters: PositiveInt = 200_000
    #: Audio, image and video parts in one request.
    max_items: PositiveInt = 32
    max_audio_seconds: PositiveFloat = 1800
    max_video_seconds: PositiveFloat = 600
    #: One image or video frame, before it is scaled down.
    max_pixels: PositiveInt = 64_000_000
    #: The frames stored in one video.
    max_video_frames: PositiveInt = 40_000
    #: Those frames together, which is what decoding costs. Ten minutes of 1080p at 30 a second fit.
    max_video_pixels: PositiveInt = 40_000_000_000
    #: The frames kept of one video are scaled down to fit this many pixels together.
    video_pixel_budget: PositiveInt = 100_000_000
    #: All the media of one request, once decoded.
    max_decoded_bytes: PositiveInt = 512 * 2**20
    fetch_timeout_s: PositiveFloat = 20
    #: All the URLs of one request together.
    max_fetch_bytes: PositiveInt = 64 * 2**20
    #: The voices that callers may add to `voice_dir`, and the file that each is made from.
    max_uploaded_voices: NonNegativeInt = 256
    max_voice_bytes: PositiveInt = 10 * 2**20
    allow_private_urls: bool = False

    @property
    def longest_seconds(self) -> float:
        """No track of any file may be longer than this."""
        return max(self.max_audio_seconds, self.max_video_seconds)

    def check_pixels(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise BadRequest(f"{width} x {height} is over {self.max_pixels:,} pixels (limits.max_pixels).")

    def check_decoded_bytes(self, size: float) -> None:
        if size > self.max_decoded_bytes:
            raise BadRequest("The request's media are too large once decoded (limits.max_decoded_bytes).")
