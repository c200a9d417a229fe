"""Internal: the bytes of an image file as pixels. Importing this module imports Pillow."""

import re
import struct
from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image

_ORIENTATION_TAG, _BITS_PER_SAMPLE_TAG = 0x112, 0x102
#: For each EXIF orientation, what brings the picture upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_JPEG_END, _JPEG_PROGRESSIVE_FRAME = b"\xff\xd9", b"\xff\xc2"
# A scan's marker and length; its number of channels, each with two bytes; and three bytes more.
_JPEG_SCAN = re.compile(rb"\xff\xda..(\x01.{5}|\x02.{7}|\x03.{9}|\x04.{11})", re.DOTALL)
# Bytes for a decoder that wants more, with each restart marker in case it waits for one.
_JPEG_FILLER = b"".join(bytes([*range(254, 0, -3), 0xFF, 0xD0 + number]) for number in range(8))


def decode(encoded: bytes, is_grey: bool) -> np.ndarray:
    """An upright image as bytes, (rows, columns, channels), in BGR order or with one channel."""
    image = _load(encoded)
    turn = None
    with suppress(SyntaxError, ValueError, struct.error):  # damaged EXIF leaves the pixels sound
        turn = _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    if image.mode.startswith(("I", "F")):  # Pillow would clip these
        image = Image.fromarray(_as_bytes(image))
    if turn is not None:
        image = image.transpose(turn)
    image.info.pop("transparency", None)
    return np.atleast_3d(np.asarray(image.convert("L" if is_grey else "RGB")))[..., ::-1]


def _load(encoded: bytes) -> Image.Image:
    try:
        image = Image.open(BytesIO(encoded))
    except Image.UnidentifiedImageError:
        raise ValueError("expected an image in a format that Pillow reads.") from None
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        return _jpeg_without_end(encoded)
    return image


def _jpeg_without_end(encoded: bytes) -> Image.Image:
    """A JPEG that lacks only its end marker. A decoder would make up any more that is missing."""
    encoded = encoded.removesuffix(_JPEG_END[:1])
    image, filled = (Image.open(BytesIO(encoded + end + _JPEG_END)) for end in (b"", _JPEG_FILLER))
    lacks_scans = image.info.get("progressive") and not _has_last_scans(encoded)
    if lacks_scans or image.tobytes() != filled.tobytes():
        raise ValueError("the JPEG file is cut short.")
    return image


def _has_last_scans(encoded: bytes) -> bool:
    """Whether a progressive JPEG has scans for the lowest bit of each channel's 64 coefficients."""
    frame = encoded.rindex(_JPEG_PROGRESSIVE_FRAME)
    missing = 64 * encoded[frame + 9]
    for channels, *_, first, last, bits in _JPEG_SCAN.findall(encoded, frame):
        if not bits & 0xF:
            missing -= channels * (last - first + 1)
    return missing <= 0


def _as_bytes(image: Image.Image) -> np.ndarray:
    """The grey levels of an image with more than 8 bits, from 0 to 255."""
    values = np.asarray(image)
    if image.mode == "F":
        levels = _within(values, 1, "floats") * 255 + 0.5
    elif image.mode == "I" and image.format not in ("PNG", "PPM"):
        levels = _within(values, 255, "signed or 32-bit integers")
    else:  # the top 8 bits, as in CNTK
        bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, [16])[0]
        levels = values >> (bits - 8)
    if levels.max() < 1 and values.any():
        raise ValueError(
            f"the image would be all black in 8 bits, as its values reach only {values.max():g}. "
            "Save it with 8 bits, or use its whole range."
        )
    return levels.astype(np.uint8)


def _within(values: np.ndarray, white: int, kind: str) -> np.ndarray:
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"an image of {kind} must go from 0 for black to {white} for white, but this one goes "
            f"from {values.min():g} to {values.max():g}. Scale it, or save it with 8 or 16 bits."
        )
    return values
