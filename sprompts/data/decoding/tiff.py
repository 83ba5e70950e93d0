"""Decodes TIFF with tifffile if Pillow would lose or refuse its samples: over 8 bits, or CMYK with alpha."""

import io
import math
from functools import partial

import numpy as np
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from sprompts.data.decoding import pillow_formats
from sprompts.data.decoding.color import convert_to_srgb
from sprompts.data.decoding.frame import Frame
from sprompts.data.decoding.limits import MAX_DECODED_BYTES, check_dimensions
from sprompts.data.decoding.samples import apply_tone_curves, build_row_converter
from sprompts.data.decoding.tone_curve import ToneCurve
from sprompts.errors import InvalidImageError

_COLOR_COUNTS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
# An allowlist, because a segment in an image codec has its own dimensions, which no limit would cover.
_COMPRESSIONS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
)


def read_size(data: bytes) -> tuple[int, int]:
    """Return the width and height of the first page of the TIFF file `data`."""
    page = _open_first_page(data)
    return page.imagewidth, page.imagelength


def decode_frame(data: bytes, target_size: int | None) -> Frame:
    """Decode the first page of the TIFF file `data` at full size, whatever `target_size` is."""
    page = _open_first_page(data)
    is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED
    if page.dtype is None or (page.dtype.itemsize == 1 and not (is_cmyk and page.samplesperpixel > 4)):
        return pillow_formats.decode_frame(data, target_size)
    samples = _read_samples(page, page.dtype)
    orientation = page.tags.valueof(ExifTags.Base.Orientation)
    is_premultiplied = page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,)
    if is_cmyk:
        # Premultiplied CMYK is already composited over white.
        samples = samples[..., :4] if is_premultiplied else samples
        convert_rows = partial(_convert_cmyk_rows, icc_profile=page.iccprofile)
        return Frame.from_array(samples, convert_rows, None, orientation)
    is_packed = page.bitspersample < 8 * page.dtype.itemsize and page.dtype.kind == "u"
    converter = build_row_converter(
        samples,
        declared_max=2**page.bitspersample - 1 if is_packed else None,
        is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE
        and ExifTags.Base.PhotometricInterpretation in page.tags,
        is_premultiplied=is_premultiplied,
    )
    return Frame.from_array(samples, converter, page.iccprofile, orientation)


def _open_first_page(data: bytes) -> TiffPage:
    # For these vendors' variants, tifffile would parse every page.
    page = TiffFile(io.BytesIO(data), is_lsm=False, is_ndpi=False, is_scanimage=False).pages.first
    check_dimensions(page.imagewidth, page.imagelength)
    return page


def _read_samples(page: TiffPage, dtype: np.dtype) -> np.ndarray:
    """Return [height, width, channels], with the color channels and any alpha channel."""
    for name, value, supported_values in (
        ("photometric interpretation", page.photometric, _COLOR_COUNTS),
        ("compression", page.compression, _COMPRESSIONS),
    ):
        if value not in supported_values:
            raise InvalidImageError(
                f"a {dtype.name} TIFF with the {name} {getattr(value, 'name', value)} is not supported"
            )
    color_count = _COLOR_COUNTS[PHOTOMETRIC(page.photometric)]
    if dtype.kind not in "uif" or page.samplesperpixel < color_count:
        raise InvalidImageError(
            f"a TIFF with {page.samplesperpixel} {dtype.name} samples per pixel is not supported"
        )
    # Tiles are decoded whole, however far they extend past the image.
    byte_count = (
        math.prod(page.chunks) * math.prod(page.chunked) * dtype.itemsize if page.is_tiled else page.nbytes
    )
    if byte_count > MAX_DECODED_BYTES:
        raise InvalidImageError(
            f"the TIFF decodes to {byte_count:,} bytes; the limit is {MAX_DECODED_BYTES:,}"
        )
    # tifffile would fill the missing part of the frame with zeros.
    segment_ends = [sum(segment) for segment in zip(page.dataoffsets, page.databytecounts, strict=True)]
    if len(segment_ends) < math.prod(page.chunked) or max(segment_ends) > page.parent.filehandle.size:
        raise InvalidImageError("the TIFF is truncated or damaged: strips or tiles are missing")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, samples per plane]
    samples = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)
    has_alpha = page.extrasamples[:1] != (EXTRASAMPLE.UNSPECIFIED,)
    return samples[..., : color_count + has_alpha]


def _convert_cmyk_rows(rows: np.ndarray, icc_profile: bytes | None) -> Image.Image:
    """Return RGB or RGBA, since Pillow has no mode for CMYK with alpha."""
    height, width, channel_count = rows.shape
    full_ink = 1 if rows.dtype.kind == "f" else np.iinfo(rows.dtype).max
    rows = apply_tone_curves(rows, [ToneCurve(255 / full_ink, 0)] * channel_count)
    image = convert_to_srgb(Image.frombytes("CMYK", (width, height), rows[..., :4].tobytes()), icc_profile)
    if channel_count > 4:
        image.putalpha(Image.fromarray(rows[..., 4]))
    return image
