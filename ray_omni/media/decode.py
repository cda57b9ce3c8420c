"""Files to arrays. A file is recognised by its content, and measured before it is decoded."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps

from ray_omni.common.errors import BadRequest
from ray_omni.media.fetch import read_inline
from ray_omni.media.items import Audio, Image, Video
from ray_omni.media.limits import Limits
from ray_omni.media.sound import decode_audio
from ray_omni.media.video import decode_video

_IMAGES = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def decode(kind: str, source: str | bytes, limits: Limits, fps: float, sound: bool) -> Audio | Image | Video:
    """`source` is a file's bytes, base64 or a data URL. `fps` and `sound` are for a video."""
    data = read_inline(source) if isinstance(source, str) else source
    if kind == "video":
        return decode_video(data, limits, fps, sound=sound)
    return decode_audio(data, limits) if kind == "audio" else decode_image(data, limits)


def decode_image(data: bytes, limits: Limits) -> Image:
    """The first frame, upright, with transparent areas on white."""
    try:
        image: PIL.Image.Image = PIL.Image.open(io.BytesIO(data), formats=_IMAGES)
        limits.check_pixels(image.width, image.height)
        limits.check_decoded_bytes(image.width * image.height * 3)
        image = PIL.ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white, not scale it.
            image = PIL.Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = PIL.Image.new("RGBA", image.size, "white")
            image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
        return Image(np.array(image.convert("RGB")))
    except BadRequest:
        raise
    except PIL.Image.DecompressionBombError:
        raise BadRequest("The image has too many pixels (limits.max_pixels).") from None
    except PIL.UnidentifiedImageError:
        raise BadRequest(f"The data is not an image in a known format ({', '.join(_IMAGES)}).") from None
    except Exception:  # Each of Pillow's readers fails in its own way.
        raise BadRequest("The image is damaged or cut short.") from None
