"""A JPEG is decoded if all of its image data is present, and rejected if any is missing."""

import io

import numpy as np
import pytest
from fixtures.unusual_images import encode_image
from PIL import Image

from sprompts.data.images import decode_image
from sprompts.errors import InvalidImageError

END_MARKER = b"\xff\xd9"
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (131, 150, 3), dtype=np.uint8))
ENCODINGS = {
    "baseline": encode_image(NOISE, "JPEG"),
    "optimized": encode_image(NOISE, "JPEG", optimize=True, subsampling=0),
    "progressive": encode_image(NOISE, "JPEG", progressive=True),
    "restarts": encode_image(NOISE, "JPEG", restart_marker_rows=1),
    "gray": encode_image(NOISE.convert("L"), "JPEG"),
    "cmyk": encode_image(NOISE.convert("CMYK"), "JPEG"),
    "thumbnail": encode_image(NOISE, "JPEG", comment=encode_image(NOISE.resize((8, 8)), "JPEG")),
}
# libjpeg warns about these, and decodes them correctly.
NONCONFORMING_ENCODINGS = {
    "stray-header-bytes": encode_image(NOISE, "JPEG").replace(b"\xff\xdb", b"abc\xff\xdb", 1),
    "unknown-jfif-version": encode_image(NOISE, "JPEG").replace(b"JFIF\0\1", b"JFIF\0\2", 1),
}
ENCODINGS |= NONCONFORMING_ENCODINGS


def decode_with_pillow(jpeg, scale=1):
    image = Image.open(io.BytesIO(jpeg))
    image.draft(None, (image.width // scale, image.height // scale))
    return np.asarray(image.convert("RGB"))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("target_size", "scale"), [(None, 1), (66, 1), (65, 2), (32, 4), (4, 8)])
def test_pixels_equal_those_of_pillow(encoding, target_size, scale):
    jpeg = ENCODINGS[encoding]
    assert np.array_equal(decode_image(jpeg, target_size), decode_with_pillow(jpeg, scale))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_complete_data_is_decoded_whatever_follows_it(encoding):
    jpeg = ENCODINGS[encoding]
    endings = [b"", b"\xff", bytes(5000), END_MARKER + bytes(5000), END_MARKER + jpeg[:900]]
    endings += [bytes(50) + END_MARKER, b"webcam padding" * 4 + END_MARKER]
    for ending in endings:
        pixels = decode_image(jpeg.removesuffix(END_MARKER) + ending)
        assert np.array_equal(pixels, decode_with_pillow(jpeg)), ending[:20]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("kept_fraction", [0.01, 0.33, 0.95])
def test_truncated_data_is_rejected_whatever_follows_it(encoding, kept_fraction):
    jpeg = ENCODINGS[encoding]
    kept_bytes = jpeg[: int(len(jpeg) * kept_fraction)]
    padding = bytes(len(jpeg) * 10)
    endings = [b"", END_MARKER, padding, END_MARKER + padding]
    if encoding not in NONCONFORMING_ENCODINGS:  # Zeros are valid codes, and only the first warning is known.
        endings.append(padding + END_MARKER)
    for ending in endings:
        for target_size in (None, 16):
            with pytest.raises(InvalidImageError, match="truncated"):
                decode_image(kept_bytes + ending, target_size)


@pytest.mark.parametrize("ending", [b"", END_MARKER])
def test_progressive_file_without_its_last_scan_is_rejected(ending):
    jpeg = ENCODINGS["progressive"]
    with pytest.raises(InvalidImageError, match="truncated"):
        decode_image(jpeg[: jpeg.rindex(b"\xff\xda")] + ending)


def test_missing_restart_interval_is_rejected():
    jpeg = ENCODINGS["restarts"]
    with pytest.raises(InvalidImageError, match="damaged"):
        decode_image(jpeg[: jpeg.index(b"\xff\xd2")] + jpeg[jpeg.index(b"\xff\xd4") :])


def test_uniform_area_that_is_coded_as_zero_bytes_is_not_padding():
    image = Image.new("L", (512, 512), 128)
    image.paste(NOISE.resize((16, 16)))
    jpeg = encode_image(image, "JPEG", optimize=True)
    assert jpeg[-100:-3] == bytes(97)
    assert np.array_equal(decode_image(jpeg), decode_with_pillow(jpeg))


def test_segment_limit_is_enforced():
    jpeg = ENCODINGS["baseline"]
    with pytest.raises(InvalidImageError, match="50,000 segments"):
        decode_image(jpeg[:2] + b"\xff\xfe\0\2" * 50_000 + jpeg[2:])


def test_truncated_photos_are_rejected(shared_data):
    paths = list(shared_data.glob("cases/invalid-*"))
    assert paths
    for path in paths:
        with pytest.raises(InvalidImageError, match="JPEG is truncated"):
            decode_image(path.read_bytes())
