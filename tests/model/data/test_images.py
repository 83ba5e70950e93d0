"""The image decoder: formats, orientation, color, transparency, limits and damaged files."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from fixtures.unusual_images import create_exif, encode_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw, TiffImagePlugin

from sprompts.data.images import MAX_BYTES, decode_image, read_pixel_count
from sprompts.data.sources import read_image_source
from sprompts.errors import InvalidImageError

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF"]
RED = (255, 0, 0)
GREEN = (0, 255, 0)
BLUE = (0, 0, 255)
WHITE = (255, 255, 255)


def create_scene(width=64, height=32):
    """Return an image that every rotation and reflection changes."""
    image = Image.new("RGB", (width, height), BLUE)
    image.paste(RED, (0, 0, width // 2, height // 2))
    return image


def compute_mean_difference(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second, dtype=float)).mean()


def build_png(width, height, bit_depth, color_type, rows=b"", **chunks):
    """Assemble a PNG from its chunks, for layouts that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items():
        chunk = name.encode() + body
        data += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return data


def list_pixels(image):
    return [tuple(pixel) for pixel in np.asarray(image).reshape(-1, 3).tolist()]


@pytest.mark.parametrize("image_format", FORMATS)
def test_every_format_decodes_to_rgb(image_format):
    if image_format == "HEIF":
        pytest.importorskip("pillow_heif")
    image = decode_image(encode_image(create_scene(), image_format))
    assert image.mode == "RGB"
    assert compute_mean_difference(image, create_scene()) < 8


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "stored_transform"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (4, "FLIP_TOP_BOTTOM"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (7, "TRANSVERSE"),
        (8, "ROTATE_270"),
    ],
)
def test_exif_orientation_is_applied_once(image_format, orientation, stored_transform):
    stored_image = create_scene().transpose(Image.Transpose[stored_transform])
    data = encode_image(stored_image, image_format, exif=create_exif(orientation))
    assert compute_mean_difference(decode_image(data), create_scene()) < 8


@pytest.mark.parametrize("is_pil_image", [False, True])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_exif_orientation_is_applied_when_another_tag_is_malformed(image_format, is_pil_image):
    orientation_entry = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    text_resolution_entry = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")  # XResolution must be a rational.
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_entry + text_resolution_entry + bytes(4)
    data = encode_image(create_scene().transpose(Image.Transpose.ROTATE_90), image_format, exif=exif)
    if is_pil_image:
        data = read_image_source(Image.open(io.BytesIO(data)))
    assert compute_mean_difference(decode_image(data), create_scene()) < 8


@pytest.mark.parametrize("metadata", [{"exif": b"Exif\0\0broken!!!"}, {"icc_profile": b"broken"}])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_damaged_metadata_is_ignored(image_format, metadata):
    data = encode_image(create_scene(), image_format, **metadata)
    assert compute_mean_difference(decode_image(data), create_scene()) < 8
    pil_data = read_image_source(Image.open(io.BytesIO(data)))
    assert compute_mean_difference(decode_image(pil_data), create_scene()) < 8


@pytest.mark.parametrize(
    ("chunk_type", "prefix"), [("zTXt", b"key\0\0"), ("iTXt", b"key\0\1\0\0\0"), ("iCCP", b"name\0\0")]
)
def test_png_with_large_metadata_is_decoded(chunk_type, prefix):
    chunks = {chunk_type: prefix + zlib.compress(bytes(10 * 2**20))}
    assert list_pixels(decode_image(build_png(1, 1, 8, 2, b"\0\xff\0\0", **chunks))) == [RED]


def test_png_without_its_end_chunk_is_decoded():
    assert list_pixels(decode_image(build_png(1, 1, 8, 2, b"\0\xff\0\0")[:-12])) == [RED]


def test_png_with_missing_rows_is_rejected():
    with pytest.raises(InvalidImageError, match="truncated"):
        decode_image(build_png(1, 3, 8, 2, b"\0\xff\0\0"))


@pytest.mark.parametrize(
    ("image_format", "dtype", "white_level"),
    [
        ("PNG", "uint16", 65535),
        ("PNG", "uint16", 4095),
        ("PPM", "uint16", 65535),
        ("TIFF", ">u2", 4095),
        ("TIFF", "int32", 255),
        ("TIFF", "float32", 1),
    ],
)
def test_high_bit_depth_grayscale_is_rescaled(image_format, dtype, white_level):
    values = (np.array([[0, 0.2, 0.6]]) * white_level).astype(dtype)
    image = decode_image(encode_image(Image.fromarray(values), image_format))
    assert list_pixels(image) == [(0,) * 3, (51,) * 3, (153,) * 3]


@pytest.mark.parametrize(
    "data",
    [
        encode_image(Image.frombytes("RGBA", (2, 1), bytes([9, 200, 9, 0, 0, 0, 0, 255]))),
        encode_image(Image.frombytes("LA", (2, 1), bytes([9, 0, 0, 255]))),
        build_png(2, 1, 8, 3, b"\0\0\1", PLTE=b"\xff\0\0\0\0\0", tRNS=b"\0"),
        build_png(2, 1, 4, 0, b"\0\x50", tRNS=b"\0\5"),
        build_png(2, 1, 16, 0, b"\0\x12\x34\0\0", tRNS=b"\x12\x34"),
        build_png(2, 1, 8, 2, b"\0\1\2\3\0\0\0", tRNS=b"\0\1\0\2\0\3"),
        build_png(2, 1, 16, 2, b"\0\x11\x22\x33\x44\x55\x66" + bytes(6), tRNS=b"\x11\x22\x33\x44\x55\x66"),
    ],
    ids=["rgba", "gray-alpha", "palette", "gray-4", "gray-16", "rgb-8", "rgb-16"],
)
def test_transparent_pixels_become_white(data):
    assert list_pixels(decode_image(data)) == [WHITE, (0, 0, 0)]


def draw_ring(fill, outline=None, size=200):
    """Return a ring on a transparent background that hides the ring's own color."""
    image = Image.new("RGBA", (size, size), (*fill, 0))
    draw = ImageDraw.Draw(image)
    draw.ellipse((size * 0.1, size * 0.1, size * 0.9, size * 0.9), fill, outline, width=3)
    draw.ellipse((size * 0.4, size * 0.4, size * 0.6, size * 0.6), (*fill, 0), outline, width=3)
    return image


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "GIF", "TIFF"])
@pytest.mark.parametrize(("color", "size"), [(WHITE, 32), (WHITE, 700), ((245, 240, 230), 200)])
def test_light_artwork_on_transparency_gets_a_black_background(image_format, color, size):
    image = decode_image(encode_image(draw_ring(color, size=size), image_format, lossless=True), 32)
    assert image.getpixel((0, 0)) == (0, 0, 0)
    assert image.getpixel((image.width // 4, image.height // 2)) == color


@pytest.mark.parametrize(
    ("fill", "outline"), [(WHITE, (0, 0, 0)), ((255, 255, 0), None), ((128, 128, 128), None)]
)
def test_artwork_that_is_visible_on_white_keeps_a_white_background(fill, outline):
    assert decode_image(encode_image(draw_ring(fill, outline))).getpixel((0, 0)) == WHITE


def test_cmyk_jpeg_is_converted_to_rgb():
    image = decode_image(encode_image(create_scene().convert("CMYK"), "JPEG", quality=95))
    assert compute_mean_difference(image, create_scene()) < 8


def test_cmyk_tiff_with_alpha_is_decoded_from_several_strips():
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 1, 257: 2, 258: (8,) * 5, 262: 5, 273: (0, 5), 277: 5, 278: 1, 279: (5, 5), 338: 2})
    stream = io.BytesIO()
    tags.save(stream)
    strips = bytes([0, 255, 255, 0, 255, 0, 0, 0, 255, 0])
    assert list_pixels(decode_image(stream.getvalue() + strips)) == [RED, WHITE]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_icc_profile_is_applied(image_format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_green_swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")
    profile = red_green_swapped + bytes(2**20)  # It spans many JPEG segments, and exceeds Pillow's PNG limit.
    image = decode_image(encode_image(Image.new("RGB", (1, 1), RED), image_format, icc_profile=profile))
    assert compute_mean_difference(image, Image.new("RGB", (1, 1), GREEN)) < 3


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_animation_decodes_to_its_first_frame(image_format):
    second_frame = Image.new("RGB", (64, 32), GREEN)
    data = encode_image(create_scene(), image_format, save_all=True, append_images=[second_frame])
    assert compute_mean_difference(decode_image(data), create_scene()) < 8


def test_jpeg_is_downscaled_but_not_below_target_size():
    assert decode_image(encode_image(create_scene(1920, 1080), "JPEG"), 224).size == (480, 270)
    assert decode_image(encode_image(create_scene(1920, 300), "JPEG"), 224).size == (1920, 300)
    assert decode_image(encode_image(create_scene(1, 20_000)), 224).size == (1, 20_000)


@pytest.mark.parametrize("image_format", FORMATS)
def test_truncated_file_is_rejected(image_format):
    if image_format == "HEIF":
        pytest.importorskip("pillow_heif")
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    data = encode_image(Image.fromarray(noise), image_format)
    with pytest.raises(InvalidImageError, match="damaged"):
        decode_image(data[: len(data) * 3 // 4])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("resolution", [9_000, 12_000, 100_000])
def test_pixel_limit_is_enforced_from_the_header(resolution):
    with pytest.raises(InvalidImageError, match="80,000,000"):
        decode_image(build_png(resolution, resolution, 8, 2))


@pytest.mark.parametrize("image_format", FORMATS)
def test_pixel_count_is_read_from_the_header(image_format):
    if image_format == "HEIF":
        pytest.importorskip("pillow_heif")
    data = encode_image(create_scene(), image_format)
    assert read_pixel_count(data) == 64 * 32
    assert read_pixel_count(data[:5]) == 0


def test_pixel_count_is_zero_above_the_limit():
    assert read_pixel_count(build_png(8000, 10_000, 8, 2)) == 80_000_000
    assert read_pixel_count(build_png(8001, 10_000, 8, 2)) == 0


def test_forked_child_decodes_what_its_parent_has_decoded(tmp_path):
    script = """
import os, pathlib, signal, sys
from sprompts.data.images import decode_image

files = [path.read_bytes() for path in pathlib.Path(sys.argv[1]).iterdir()]
expected = [decode_image(data).tobytes() for data in files]
if os.fork() == 0:
    signal.alarm(60)
    os._exit([decode_image(data).tobytes() for data in files] != expected)
assert os.wait()[1] == 0
"""
    for image_format in FORMATS[:-1]:
        (tmp_path / image_format).write_bytes(encode_image(create_scene(), image_format))
    (tmp_path / "float").write_bytes(
        encode_image(create_scene().convert("F"), "TIFF", compression="tiff_lzw")
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_byte_limit_is_enforced():
    with pytest.raises(InvalidImageError, match="64 MiB"):
        decode_image(bytes(MAX_BYTES + 1))


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [(b"", "empty"), (b"<html>", "not a JPEG"), (encode_image(create_scene(), "EPS"), "not a JPEG")],
    ids=["empty", "html", "eps"],
)
def test_unsupported_file_is_rejected(data, expected_error):
    with pytest.raises(InvalidImageError, match=expected_error):
        decode_image(data)


def test_heic_codec_is_imported_only_for_a_heic_file():
    pytest.importorskip("pillow_heif")
    script = """
import sys
from sprompts.data.images import decode_image

assert "pillow_heif" not in sys.modules
assert decode_image(sys.stdin.buffer.read()).size == (64, 32)
"""
    subprocess.run([sys.executable, "-c", script], input=encode_image(create_scene(), "HEIF"), check=True)


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from(FORMATS[:7]), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4)
)
def test_corrupted_file_decodes_to_rgb_or_is_rejected(image_format, byte_changes):
    data = bytearray(encode_image(create_scene(8, 8), image_format))
    for position, value in byte_changes:
        data[position % len(data)] = value
    try:
        outcome = decode_image(bytes(data), 224).mode
    except InvalidImageError:
        outcome = "rejected"
    assert outcome in ("RGB", "rejected")


def test_files_from_cameras_and_editors_decode_correctly(shared_data):
    images = {path.name: decode_image(path.read_bytes(), 224) for path in shared_data.glob("formats/*/*")}
    assert {image.mode for image in images.values()} == {"RGB"}
    equivalent_pairs = [(f"Portrait_{orientation}.jpg", "Portrait_1.jpg") for orientation in range(2, 9)]
    equivalent_pairs += [
        (name, "tp1n3p08.png") for name in images if name.startswith("tb") and "0g" not in name
    ]
    equivalent_pairs += [("kimono.rotate90.avif", "kimono.avif"), ("basi0g16.png", "basn0g16.png")]
    for name, reference_name in equivalent_pairs:
        assert compute_mean_difference(images[name], images[reference_name]) < 6, name
    assert images["hpredict_cmyk.tiff"].getpixel((0, 0)) == WHITE
    assert images["IMG_5195.HEIC"].height > images["IMG_5195.HEIC"].width


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "P with transparency", "RGB", "RGBA", "CMYK", "I;16"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_downscaled_decode_matches_full_size_decode(mode, orientation):
    image = create_scene(1103, 707).convert("L" if mode == "I;16" else mode.split()[0])
    if mode in ("LA", "RGBA"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image).astype(np.uint16) * 257)
    options = {"transparency": image.getpixel((0, 0))} if "transparency" in mode else {}
    data = encode_image(image, "TIFF" if mode == "CMYK" else "PNG", exif=create_exif(orientation), **options)
    downscaled = decode_image(data, 32)
    full_size = decode_image(data)
    assert downscaled.size == ((158, 101) if orientation == 1 else (101, 158))
    assert compute_mean_difference(downscaled.resize((32, 32)), full_size.resize((32, 32))) < 1
