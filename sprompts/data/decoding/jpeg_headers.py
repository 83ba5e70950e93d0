"""Reads a JPEG's segments, for the metadata and checks that simplejpeg lacks."""

import re
import struct
from dataclasses import dataclass

from sprompts.data.decoding.limits import MAX_SCANS, MAX_SEGMENTS, check_dimensions
from sprompts.errors import InvalidImageError

END_OF_IMAGE = b"\xff\xd9"

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_SEGMENT_START = struct.Struct(">HH")
"""The marker, and the length of the rest of the segment."""
_FRAME_CODES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_BASELINE_FRAME_CODE = 0xC0
_PROGRESSIVE_FRAME_CODES = (0xC2, 0xCA)
_SCAN_CODE = 0xDA
_APP1_CODE = 0xE1
_APP2_CODE = 0xE2
_PARSED_MARKERS = frozenset(0xFF00 | code for code in (*_FRAME_CODES, _SCAN_CODE, _APP1_CODE, _APP2_CODE))
_SKIPPED_MARKERS = frozenset([*range(0xFFC0, 0xFFD0), *range(0xFFDA, 0xFFFF)]) - _PARSED_MARKERS
_COEFFICIENT_COUNT = 64
_ICC_PREFIX = b"ICC_PROFILE\0"
_ICC_HEADER_LENGTH = len(_ICC_PREFIX) + 2
"""The prefix is followed by the fragment's index and the fragment count."""


@dataclass(slots=True)
class JpegHeaders:
    """What the segments of the main image declare."""

    width: int = 0
    height: int = 0
    component_count: int = 0
    is_baseline: bool = False
    is_progressive: bool = False
    scan_count: int = 0
    last_scan_offset: int = 0
    """The offset of the last scan's compressed data."""
    exif_block: bytes = b""
    xmp_packet: bytes = b""
    icc_profile: bytes = b""


def parse_jpeg_headers(data: bytes) -> JpegHeaders:
    """Parse the JPEG file `data`. Raises `InvalidImageError` if it exceeds a limit or lacks scans."""
    headers = JpegHeaders()
    icc_fragments = []
    completed_count = 0
    offset = 2
    # Skipping the tables takes few operations, since this loop is a large part of decoding a thumbnail.
    for _ in range(MAX_SEGMENTS):
        try:
            marker, length = _SEGMENT_START.unpack_from(data, offset)
        except struct.error:
            break
        if marker in _SKIPPED_MARKERS:
            offset += 2 + length
            continue
        if marker not in _PARSED_MARKERS:  # The offset is at compressed data, stray bytes or the end marker.
            match = _MARKER.search(data, offset)
            if match is None or match[0] == END_OF_IMAGE:
                break
            offset = match.start()
            continue
        code = marker & 0xFF
        body = data[offset + 4 : offset + 2 + length]
        offset += 2 + length
        if offset > len(data):
            break
        if code in _FRAME_CODES and not headers.width:
            headers.height, headers.width, headers.component_count = struct.unpack_from(">xHHB", body)
            headers.is_baseline = code == _BASELINE_FRAME_CODE
            headers.is_progressive = code in _PROGRESSIVE_FRAME_CODES
            check_dimensions(headers.width, headers.height)
        elif code == _SCAN_CODE:
            headers.scan_count += 1
            headers.last_scan_offset = offset
            if headers.scan_count > MAX_SCANS:
                raise InvalidImageError(f"the JPEG has more than the limit of {MAX_SCANS} scans")
            completed_count += _count_completed_coefficients(body, headers.is_progressive)
            if headers.scan_count == 1 and not headers.is_progressive and body[0] >= headers.component_count:
                break  # libjpeg reads no further scan.
        elif code == _APP1_CODE and body.startswith(b"Exif\0\0"):
            headers.exif_block = headers.exif_block or body
        elif code == _APP1_CODE and body.startswith(b"http://ns.adobe.com/xap/1.0/\0"):
            headers.xmp_packet = body
        elif code == _APP2_CODE and body.startswith(_ICC_PREFIX):
            icc_fragments.append(body)
    else:
        raise InvalidImageError(f"the JPEG has more than the limit of {MAX_SEGMENTS:,} segments")
    # libjpeg gives no warning for a file that ends between two scans.
    if not headers.width or completed_count < headers.component_count * _COEFFICIENT_COUNT:
        raise InvalidImageError("the JPEG is truncated or damaged (it ends before its last scan)")
    if icc_fragments:
        headers.icc_profile = b"".join(fragment[_ICC_HEADER_LENGTH:] for fragment in sorted(icc_fragments))
    return headers


def _count_completed_coefficients(scan_header: bytes, is_progressive: bool) -> int:
    """Return the number of coefficients, summed over the components, that the scan gives their last bit."""
    component_count = scan_header[0]
    if not is_progressive:
        return component_count * _COEFFICIENT_COUNT
    first_index, last_index, bit_positions = scan_header[-3:]
    return 0 if bit_positions & 0x0F else component_count * (last_index - first_index + 1)
