"""Decodes PNG with libpng, which keeps all 16 bits of a color and reports missing rows, unlike Pillow."""

import struct
import zlib

import imagecodecs

from sprompts.data.decoding.frame import Frame
from sprompts.data.decoding.limits import check_dimensions
from sprompts.data.decoding.orientation import parse_orientation
from sprompts.data.decoding.samples import build_row_converter
from sprompts.errors import InvalidImageError

_SIGNATURE_LENGTH = 8
_CHUNK_HEADER = struct.Struct(">I4s")
_CRC_LENGTH = 4
_PIXEL_CHUNK_TYPES = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_MAX_PROFILE_BYTES = 8 * 2**20


def read_size(data: bytes) -> tuple[int, int]:
    """Return the width and height in the header of the PNG file `data`."""
    chunk_type, width, height = struct.unpack_from(">4sII", data, _SIGNATURE_LENGTH + 4)
    if chunk_type != b"IHDR":
        raise InvalidImageError("the PNG is damaged: its first chunk is not IHDR")
    check_dimensions(width, height)
    return width, height


def decode_frame(data: bytes, target_size: int | None) -> Frame:
    """Decode the default image of the PNG file `data` at full size, whatever `target_size` is."""
    read_size(data)
    pixel_stream, metadata = _split_chunks(data)
    samples = imagecodecs.png_decode(pixel_stream)
    icc_profile = _decompress_profile(metadata[b"iCCP"]) if b"iCCP" in metadata else None
    orientation = parse_orientation(metadata[b"eXIf"]) if b"eXIf" in metadata else None
    if samples.itemsize == 1 and (samples.ndim == 2 or samples.shape[2] == 3):
        return Frame.from_pixels(samples, icc_profile, orientation)
    return Frame.from_array(samples, build_row_converter(samples), icc_profile, orientation)


def _split_chunks(data: bytes) -> tuple[bytearray, dict[bytes, bytes]]:
    """Return a PNG file of only the chunks that define pixels, and the bodies of the metadata by chunk type.

    libpng gets no metadata, since it would decompress up to 8 GB of text that nothing reads.
    """
    view = memoryview(data)
    pixel_stream = bytearray(view[:_SIGNATURE_LENGTH])
    metadata = {}
    start = _SIGNATURE_LENGTH
    while start + _CHUNK_HEADER.size <= len(data):
        body_length, chunk_type = _CHUNK_HEADER.unpack_from(data, start)
        stop = start + _CHUNK_HEADER.size + body_length + _CRC_LENGTH
        if chunk_type in _PIXEL_CHUNK_TYPES:
            pixel_stream += view[start:stop]
        elif chunk_type == b"IEND" or not chunk_type.isalpha():
            break
        elif chunk_type in (b"iCCP", b"eXIf"):
            metadata[chunk_type] = bytes(view[start:stop][_CHUNK_HEADER.size : -_CRC_LENGTH])
        start = stop
    return pixel_stream, metadata


def _decompress_profile(chunk_body: bytes) -> bytes | None:
    """Return the profile in an iCCP chunk, or None if it is damaged or exceeds `_MAX_PROFILE_BYTES`."""
    _, _, method_and_profile = chunk_body.partition(b"\0")
    decompressor = zlib.decompressobj()
    try:
        profile = decompressor.decompress(method_and_profile[1:], _MAX_PROFILE_BYTES)
    except zlib.error:
        return None
    return profile if decompressor.eof else None
