"""Decodes the content of an image file to the RGB image that a viewer would display."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Protocol, cast

import numpy as np
from PIL import Image

from sprompts.data.decoding import jpeg
from sprompts.data.decoding.color import convert_to_srgb, is_srgb
from sprompts.data.decoding.frame import STRIP_PIXELS, Frame
from sprompts.data.decoding.limits import MAX_PIXELS
from sprompts.data.decoding.orientation import apply_orientation, get_upright_size, is_upright
from sprompts.data.decoding.transparency import composite_over_background
from sprompts.errors import InvalidImageError

MAX_BYTES = 64 * 2**20
JPEG_SIGNATURE = b"\xff\xd8\xff"

# A module in `decoding` to the signatures of its files. It is imported on first use, with its codec library.
_DECODER_SIGNATURES = {
    "png": (b"\x89PNG\r\n\x1a\n",),
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "pnm": (b"P2", b"P3", b"P5", b"P6"),
}
_REDUCING_GAP = 3
"""Box-reducing to this multiple of the target size is indistinguishable from resampling the full frame."""
_VALIDATION_SIZE = 32
_MAX_SIDE_FACTOR = 4
_SHORTENED_SIDE_FACTOR = 2
"""`decode_pixels` shortens a side above `_MAX_SIDE_FACTOR` times the target size to this multiple of it."""


class _Decoder(Protocol):
    """A format's module. Both functions check the limits first, and may raise any exception for bad data."""

    def read_size(self, data: bytes) -> tuple[int, int]: ...

    def decode_frame(self, data: bytes, target_size: int | None) -> Frame: ...


def decode_image(data: bytes, target_size: int | None = None) -> Image.Image:
    """Return the first frame in 8-bit sRGB, with its EXIF orientation applied and without transparency.

    Args:
        data: The content of an image file. The format is detected from the content.
        target_size: The side of the square that the caller will resize the image to. A large image is then
            returned downscaled, which saves time and memory, but with neither side below `target_size`.

    Raises:
        InvalidImageError: `data` is empty, is damaged, has an unsupported format or exceeds a limit.
    """
    return _run_decoder(_decode_image, data, target_size)


def decode_pixels(data: bytes, target_size: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Like `decode_image`, but return uint8 [height, width, 3] and the upright width and height in the file.

    No side of the array exceeds 4 times `target_size`, so its aspect ratio may differ from the file's.
    """
    return _run_decoder(_decode_pixels, data, target_size)


def validate_image(data: bytes) -> None:
    """Raise `InvalidImageError` if `data` cannot be decoded. It skips the steps that cannot fail."""
    _run_decoder(_validate_frame, data, _VALIDATION_SIZE)


def read_pixel_count(data: bytes) -> int:
    """Return width times height from the header of `data`, or 0 if it is unreadable or exceeds a limit."""
    decoder = _select_decoder(data)
    try:
        return math.prod(decoder.read_size(data)) if len(data) <= MAX_BYTES else 0
    except Exception:  # `decode_image` reports the cause.
        return 0


def check_byte_count(byte_count: int) -> None:
    """Raise `InvalidImageError` if a file of `byte_count` bytes exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise InvalidImageError(f"the image has more than the limit of {MAX_BYTES // 2**20} MiB")


def _run_decoder[Size, Result](decode: Callable[[bytes, Size], Result], data: bytes, size: Size) -> Result:
    """Return `decode(data, size)`, and raise `InvalidImageError` for any failure that `data` causes."""
    if not data:
        raise InvalidImageError("the image is empty (0 bytes)")
    check_byte_count(len(data))
    try:
        return decode(data, size)
    except (InvalidImageError, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise InvalidImageError(f"the image has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Codecs report damaged data with almost any exception type.
        cause = " ".join(str(error).split())
        raise InvalidImageError(f"the image is truncated or damaged ({cause})") from error


def _decode_image(data: bytes, target_size: int | None) -> Image.Image:
    return _convert_for_display(_select_decoder(data).decode_frame(data, target_size), target_size)


def _decode_pixels(data: bytes, target_size: int) -> tuple[np.ndarray, tuple[int, int]]:
    frame = _select_decoder(data).decode_frame(data, target_size)
    original_size = frame.original_size or (frame.width, frame.height)
    max_side = _MAX_SIDE_FACTOR * target_size
    pixels = frame.pixels
    if pixels is not None and frame.width <= max_side >= frame.height and is_upright(frame.orientation):
        if pixels.ndim == 3 and is_srgb(frame.icc_profile, "RGB"):
            return pixels, original_size
        if pixels.ndim == 2 and is_srgb(frame.icc_profile, "L"):
            return _convert_gray_to_rgb(pixels), original_size
    image = _convert_for_display(frame, target_size)
    if max(image.size) > max_side:
        width, height = (
            side if side <= max_side else _SHORTENED_SIDE_FACTOR * target_size for side in image.size
        )
        reducing_gap = _REDUCING_GAP / _SHORTENED_SIDE_FACTOR
        image = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=reducing_gap)
    return np.asarray(image), get_upright_size(original_size, frame.orientation)


def _convert_gray_to_rgb(gray: np.ndarray) -> np.ndarray:
    # This is several times as fast as `np.repeat` or a broadcast, whose inner loop has three elements.
    pixels = np.empty((*gray.shape, 3), np.uint8)
    pixels[..., 0] = pixels[..., 1] = pixels[..., 2] = gray
    return pixels


def _validate_frame(data: bytes, target_size: int) -> None:
    if data.startswith(JPEG_SIGNATURE):
        frame = jpeg.decode_frame(data, 1, needs_color=False)
    else:
        frame = _select_decoder(data).decode_frame(data, target_size)
    if frame.pixels is None:  # Pillow cannot convert every mode that it can read.
        _convert_for_display(frame, target_size)


def _select_decoder(data: bytes) -> _Decoder:
    if data.startswith(JPEG_SIGNATURE):
        return jpeg
    for name, signatures in _DECODER_SIGNATURES.items():
        if data.startswith(signatures):
            return _import_decoder(name)
    return _import_decoder("pillow_formats")


@functools.cache
def _import_decoder(name: str) -> _Decoder:
    return cast(_Decoder, importlib.import_module(f"sprompts.data.decoding.{name}"))


def _convert_for_display(frame: Frame, target_size: int | None) -> Image.Image:
    reduction_factor = 1
    if target_size and frame.width * frame.height > STRIP_PIXELS:
        reduction_factor = min(frame.width, frame.height) // (_REDUCING_GAP * target_size)
    image = (
        _reduce_in_strips(frame, reduction_factor)
        if reduction_factor >= 2
        else frame.read_rows(0, frame.height)
    )
    if image.has_transparency_data:
        image = image.convert(_get_averageable_mode(image))
        image = composite_over_background(convert_to_srgb(image, frame.icc_profile), image.getchannel("A"))
    else:
        image = convert_to_srgb(image, frame.icc_profile)
    # Rotating comes last, since the converted image is often much smaller than the frame.
    return apply_orientation(image, frame.orientation)


def _get_averageable_mode(image: Image.Image) -> str:
    """Return a mode that displays like the image's, but has no palette and no transparent color key."""
    color_mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        return f"{color_mode}A"
    return "CMYK" if image.mode == "CMYK" else color_mode


def _reduce_in_strips(frame: Frame, factor: int) -> Image.Image:
    """Downscale by `factor`, converting one strip at a time so that the full frame is never copied."""
    mode = _get_averageable_mode(frame.read_rows(0, 1))
    reduced = Image.new(mode, (math.ceil(frame.width / factor), math.ceil(frame.height / factor)))
    strip_height = factor * (1 + STRIP_PIXELS // (frame.width * factor))
    for top in range(0, frame.height, strip_height):
        strip = frame.read_rows(top, min(top + strip_height, frame.height))
        reduced.paste(strip.convert(mode).reduce(factor), (0, top // factor))
    return reduced
