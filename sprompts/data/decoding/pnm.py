"""Decodes PGM and PPM files with over 8 bits. Pillow drops their declared maximum, and the low color bits."""

import math
import re

import numpy as np

from sprompts.data.decoding import pillow_formats
from sprompts.data.decoding.frame import Frame
from sprompts.data.decoding.samples import build_row_converter
from sprompts.errors import InvalidImageError

_COMMENT = rb"#[^\r\n]*+"
_HEADER = re.compile(rb"P(?P<kind>[2356])(?:(?:\s|%b)++(?P<last_number>\d{1,10}+)){3}\s" % _COMMENT)
_COLOR_KINDS = (b"3", b"6")
_BINARY_KINDS = (b"5", b"6")

read_size = pillow_formats.read_size


def decode_frame(data: bytes, target_size: int | None) -> Frame:
    """Decode the PNM file `data` at full size, whatever `target_size` is."""
    width, height = read_size(data)
    header = _HEADER.match(data)
    if header is None or (declared_max := int(header["last_number"])) <= 255:
        return pillow_formats.decode_frame(data, target_size)
    shape = (height, width, 3 if header["kind"] in _COLOR_KINDS else 1)
    if header["kind"] in _BINARY_KINDS:
        values = np.frombuffer(data, ">u2", count=(len(data) - header.end()) // 2, offset=header.end())
    else:
        values = np.fromstring(re.sub(_COMMENT, b" ", data[header.end() :]), np.uint16, sep=" ")
    value_count = math.prod(shape)
    if len(values) < value_count:
        raise InvalidImageError(
            f"the PNM is truncated or damaged: it has {len(values):,} of {value_count:,} values"
        )
    samples = values[:value_count].reshape(shape)
    return Frame.from_array(samples, build_row_converter(samples, declared_max=declared_max))
