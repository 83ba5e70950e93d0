"""Images with more than 8 bits per channel keep their detail and a trace of their absolute level."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sprompts.data.images import decode_image
from sprompts.errors import InvalidImageError

COLOR = np.random.default_rng(0).integers(0, 256, (48, 64, 3))
COLOR[:4] = 0
COLOR[-4:] = 255
GRAY = COLOR[..., 0]


def scale_values(pixels, dtype, black, white):
    """Return the 8-bit `pixels` as `dtype`, with values from `black` to `white`."""
    values = black + pixels / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def encode_tiff(samples, **options):
    stream = io.BytesIO()
    options.setdefault("photometric", "rgb" if samples.ndim == 3 else None)
    tifffile.imwrite(stream, samples, **options)
    return stream.getvalue()


def encode_pnm(samples, declared_max, is_text=False):
    kind = (2 if samples.ndim == 2 else 3) + (0 if is_text else 3)
    header = b"P%d\n# 1 2 3\n%d %d\n%d\n" % (kind, samples.shape[1], samples.shape[0], declared_max)
    return header + (
        " ".join(map(str, samples.flat)).encode() if is_text else samples.astype(">u2").tobytes()
    )


def decode_pixels(data):
    return np.asarray(decode_image(data), dtype=int)


def decode_gray(samples, **options):
    return np.asarray(decode_image(encode_tiff(samples, **options)).convert("L"), dtype=int)


@pytest.mark.parametrize("pixels", [GRAY, COLOR], ids=["gray", "color"])
@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        ("uint16", 4095),
        (">u2", 65535),
        ("int16", 32767),
        ("uint32", 2**32 - 1),
        ("float16", 1),
        ("float32", 1),
        ("float32", 255),
        ("float64", 1),
    ],
)
def test_tiff_in_a_standard_range_decodes_to_its_8_bit_pixels(pixels, dtype, white):
    data = encode_tiff(scale_values(pixels, dtype, 0, white))
    assert (decode_pixels(data) == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": True},
        {"compression": "zlib", "rowsperstrip": 5},
        {"compression": "zstd", "tile": (32, 32)},
        {"planarconfig": "separate"},
        {"bigtiff": True},
        {"bitspersample": 12},
    ],
    ids=str,
)
def test_tiff_layout_does_not_change_the_pixels(options):
    samples = scale_values(COLOR, "uint16", 0, 4095)
    if "planarconfig" in options:
        samples = samples.transpose(2, 0, 1)
    assert (decode_pixels(encode_tiff(samples, photometric="rgb", **options)) == COLOR).all()


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, lambda samples: encode_pnm(samples, 4095)])
def test_12_bit_color_is_not_dark(encode):
    assert (decode_pixels(encode(scale_values(COLOR, "uint16", 0, 4095))) == COLOR).all()


@pytest.mark.parametrize(
    "stray_region", [np.s_[20, 30], np.s_[:, 30], np.s_[10:30]], ids=["pixel", "column", "area"]
)
@pytest.mark.parametrize(
    ("dtype", "black", "white", "stray_value"),
    [
        ("uint16", 0, 4095, 65535),
        ("uint16", 29315, 30815, 0),
        ("float32", 0, 1, -9999),
        ("float32", 0, 1, 3.4e38),
        ("float32", 0, 1, np.nan),
        ("float32", 293, 308, -np.inf),
        ("float64", 0, 1, -1.7e308),
    ],
)
def test_stray_values_do_not_change_other_pixels(dtype, black, white, stray_value, stray_region):
    samples = scale_values(GRAY, dtype, black, white)
    expected = decode_gray(samples)
    samples[stray_region] = stray_value
    differences = np.abs(decode_gray(samples) - expected)
    differences[stray_region] = 0
    assert differences.max() <= 2


@pytest.mark.parametrize(
    ("dtype", "white", "stray_value"), [("float32", 1, 1.002), ("float32", 1, 3), ("uint16", 4095, 9000)]
)
def test_one_pixel_above_the_range_is_clipped(dtype, white, stray_value):
    samples = scale_values(GRAY, dtype, 0, white)
    samples[-1, -1] = stray_value
    assert (decode_gray(samples) == GRAY).all()


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("uint16", 29315, 30815),
        ("uint16", 2800, 3200),
        ("uint16", 7800, 8200),
        ("uint16", 0, 1023),
        ("uint16", 0, 16383),
        ("int16", -1000, 3000),
        ("float32", 293.15, 308.15),
        ("float32", 299, 301),
        ("float32", 20, 35),
        ("float32", -15, 5),
        ("float32", -1, 1),
        ("float32", 0.5, 0.52),
    ],
)
def test_narrow_range_keeps_its_detail(dtype, black, white):
    pixels = decode_gray(scale_values(GRAY, dtype, black, white))
    assert len(np.unique(pixels)) >= 64
    assert np.corrcoef(pixels.ravel(), GRAY.ravel())[0, 1] > 0.999


@pytest.mark.parametrize(
    ("dtype", "black_levels", "value_range"),
    [
        ("uint16", range(26400, 31500, 500), 1500),
        ("float32", range(263, 320, 5), 15),
        ("float32", range(-20, 45, 5), 15),
    ],
    ids=["centikelvin", "kelvin", "celsius"],
)
def test_thermal_frame_is_brighter_by_2_levels_for_every_5_kelvins(dtype, black_levels, value_range):
    frames = [scale_values(GRAY, dtype, black, black + value_range) for black in black_levels]
    assert np.diff([decode_gray(frame).mean() for frame in frames]).min() > 2


@pytest.mark.parametrize(
    ("dtype", "black_levels", "value_range"),
    [
        ("uint16", range(25000, 37000, 1000), 1500),
        ("float32", range(250, 370, 10), 15),
        ("float32", range(5, 80, 10), 15),
        ("uint16", range(7000, 9000, 250), 400),
    ],
    ids=["centikelvin", "kelvin", "celsius", "raw-counts"],
)
def test_thermal_frames_10_kelvins_apart_differ_in_tint(dtype, black_levels, value_range):
    files = [encode_tiff(scale_values(GRAY, dtype, black, black + value_range)) for black in black_levels]
    chromas = [np.asarray(decode_image(data).convert("YCbCr"))[..., 1:].mean((0, 1)) for data in files]
    assert np.linalg.norm(np.diff(chromas, axis=0), axis=1).min() > 7


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("uint16", 0, 50), ("uint16", 300, 1000), ("float32", -1, 1), ("float32", 0.5, 0.6)],
)
def test_frame_that_is_not_a_narrow_band_of_an_unknown_range_stays_gray(dtype, black, white):
    pixels = decode_pixels(encode_tiff(scale_values(GRAY, dtype, black, white)))
    assert (pixels == pixels[..., :1]).all()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.sampled_from(["uint16", "float32"]),
    st.integers(400, 60_000),
    st.integers(0, 4000),
    st.integers(20, 1000),
)
def test_brightness_of_a_narrow_band_never_falls_as_its_level_rises(dtype, black, increase, value_range):
    lower, higher = (
        scale_values(GRAY, dtype, level, level + value_range) for level in (black, black + increase)
    )
    assert decode_gray(higher).mean() > decode_gray(lower).mean() - 0.5  # Rounding to 8 bits.


@pytest.mark.parametrize(("dtype", "whites"), [("uint16", (500, 65535)), ("float32", (0.5, 600))])
def test_brightness_has_no_jump_as_the_exposure_rises(dtype, whites):
    frames = [scale_values(GRAY, dtype, 0, white) for white in np.geomspace(*whites, 400)]
    assert np.abs(np.diff([decode_gray(frame).mean() for frame in frames])).max() < 8


def test_small_hot_spot_is_brighter_than_the_rest_of_a_thermal_frame():
    samples = scale_values(GRAY, "float32", 293, 295)
    samples[20, 30:33] = (340, 350, 360)
    pixels = decode_gray(samples)
    assert (pixels > 245).sum() == 3
    assert len(np.unique(pixels)) > 128


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [("uint16", 0, 0), ("uint16", 65535, 255), ("float32", 0.6, 153), ("float32", np.nan, 0)],
)
def test_uniform_frame_keeps_its_level(dtype, value, expected):
    assert (decode_gray(np.full((16, 16), value, dtype)) == expected).all()


@pytest.mark.parametrize(("dtype", "black"), [("uint16", 65535), ("uint16", 4095), ("float32", 1)])
def test_white_is_zero_is_not_inverted(dtype, black):
    assert (decode_gray(scale_values(GRAY, dtype, black, 0), photometric="miniswhite") == GRAY).all()


@pytest.mark.parametrize("is_text", [False, True])
@pytest.mark.parametrize("max_pixel", [12, 255])
@pytest.mark.parametrize("declared_max", [1000, 4095, 16383])
def test_declared_maximum_of_a_pgm_is_white(declared_max, max_pixel, is_text):
    expected = GRAY * max_pixel // 255
    data = encode_pnm(scale_values(expected, "uint16", 0, declared_max), declared_max, is_text)
    assert (decode_pixels(data)[..., 0] == expected).all()


def test_dark_16_bit_pgm_is_not_read_as_12_bit():
    pixels = decode_pixels(encode_pnm(scale_values(GRAY, "uint16", 0, 4095), 65535))
    assert pixels.mean() < 50
    assert len(np.unique(pixels)) >= 64


@pytest.mark.parametrize("alpha_kind", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize(("dtype", "white"), [("uint16", 4095), ("uint16", 65535), ("float32", 1)])
def test_alpha_of_a_deep_tiff_is_composited(dtype, white, alpha_kind):
    pixels = np.dstack([COLOR, np.full_like(GRAY, 255)])
    pixels[:, :8] = 0
    data = encode_tiff(scale_values(pixels, dtype, 0, white), photometric="rgb", extrasamples=[alpha_kind])
    decoded = decode_pixels(data)
    assert (decoded[:, :8] == 255).all()
    assert (decoded[:, 8:] == COLOR[:, 8:]).all()


def test_orientation_of_a_deep_tiff_is_applied():
    stored = np.rot90(scale_values(GRAY, "uint16", 0, 65535))
    assert (decode_gray(stored, extratags=[(274, "H", 1, 6, True)]) == GRAY).all()


@pytest.mark.parametrize(
    "encode",
    [
        encode_tiff,
        lambda samples: encode_tiff(samples, compression="lzw", rowsperstrip=4),
        lambda samples: encode_pnm(samples, 4095),
        lambda samples: encode_pnm(samples, 4095, is_text=True),
        imagecodecs.png_encode,
    ],
    ids=["tiff", "lzw", "pgm", "text-pgm", "png"],
)
def test_truncated_deep_image_is_rejected(encode):
    data = encode(scale_values(GRAY, "uint16", 0, 4095))
    with pytest.raises(InvalidImageError, match="truncated"):
        decode_image(data[: len(data) * 3 // 4])


@pytest.mark.parametrize(
    ("options", "tags", "expected_error"),
    [
        ({}, {"ImageWidth": 8000, "ImageLength": 8000}, "limit is 640,000,000"),
        ({"tile": (16, 16)}, {"TileWidth": 60_000, "TileLength": 60_000}, "limit is 640,000,000"),
        ({}, {"Compression": 34712}, "compression JPEG2000 is not supported"),
        ({}, {"PhotometricInterpretation": 8}, "CIELAB is not supported"),
        ({}, {"ImageLength": 100}, "strips or tiles are missing"),
    ],
)
def test_unsupported_deep_tiff_is_rejected_from_its_header(options, tags, expected_error):
    stream = io.BytesIO(encode_tiff(scale_values(COLOR, "float32", 0, 1), **options))
    with tifffile.TiffFile(stream) as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value)
    with pytest.raises(InvalidImageError, match=expected_error):
        decode_image(stream.getvalue())


def test_files_in_unusual_encodings_decode_to_their_reference(shared_data):
    paths = [*shared_data.glob("cases/gray-*"), *shared_data.glob("cases/color-*")]
    assert len(paths) >= 12
    for path in paths:
        reference_path = path.with_name(f"reference-{path.name.split('-')[0]}.png")
        expected = np.asarray(Image.open(reference_path).convert("RGB"), dtype=int)
        pixels = decode_pixels(path.read_bytes())
        if "thermal" in path.name:
            assert np.corrcoef(pixels.ravel(), expected.ravel())[0, 1] > 0.999, path.name
            assert len(np.unique(pixels)) >= 128, path.name
        else:
            assert np.abs(pixels - expected).mean() < (2 if path.suffix == ".jpg" else 0.1), path.name
