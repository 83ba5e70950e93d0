"""Batched preprocessing equals Pillow's on the host and on a device, and a failing device harms nothing.

On the CPU, torchcodec's libjpeg stands in for nvJPEG.
"""

import pickle

import numpy as np
import pytest
import torch
from fixtures.precisions import DEVICES
from fixtures.unusual_images import create_exif, encode_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from sprompts.data.images import decode_image, validate_image
from sprompts.data.loaded_image import load_image
from sprompts.errors import InvalidImageError
from sprompts.inference import device_pixel_check, pixel_stackers
from sprompts.inference.pixel_loader import MAX_CONSECUTIVE_FAILURES, PixelLoader
from sprompts.inference.pixel_stackers import DeviceStacker

CPU = torch.device("cpu")
HOST_LOADER = PixelLoader(CPU)
END_MARKER = b"\xff\xd9"


def create_noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def create_photo(width, height, seed=0):
    """Return smooth colors with fine detail in the brightness."""
    colors = np.asarray(create_noise(8, 6, seed).resize((width, height))) // 2
    return Image.fromarray(colors + np.asarray(create_noise(width, height, seed))[..., :1] // 2)


PHOTO = create_photo(521, 403)
JPEG = encode_image(PHOTO, "JPEG")
STANDARD_JPEGS = [
    JPEG,
    encode_image(create_photo(521, 403, seed=1), "JPEG", exif=create_exif(1), restart_marker_rows=1),
    encode_image(create_photo(300, 270), "JPEG", subsampling="4:4:4"),
    encode_image(PHOTO.convert("L"), "JPEG"),
]
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"_XYZ").replace(b"gXYZ", b"rXYZ").replace(b"_XYZ", b"gXYZ")
HOST_FILES = {
    "thumbnail": encode_image(create_noise(32, 32), "JPEG"),
    "png": encode_image(create_photo(200, 150)),
    "rotated": encode_image(create_photo(520, 404), "JPEG", exif=create_exif(6)),
    "icc": encode_image(PHOTO, "JPEG", icc_profile=SWAPPED_PROFILE),
    "cmyk": encode_image(PHOTO.convert("CMYK"), "JPEG"),
    "rgb": encode_image(PHOTO, "JPEG", keep_rgb=True),
    "progressive": encode_image(PHOTO, "JPEG", progressive=True),
    "unterminated": JPEG.removesuffix(END_MARKER),
    "stray-bytes": JPEG.removesuffix(END_MARKER) + b"webcam padding" * 4 + END_MARKER,
    "elongated": encode_image(create_photo(700, 260), "JPEG"),
}
MIXED_FILES = [*STANDARD_JPEGS[:1], *HOST_FILES.values(), *STANDARD_JPEGS[1:]]


def preprocess(loader, files, resolution, hint=None):
    return loader.stack_pixels([loader.load_image(file, hint or [resolution]) for file in files], resolution)


def preprocess_with_pillow(files, resolution):
    images = [decode_image(file, max(resolution, 192)) for file in files]
    size = (resolution, resolution)
    return torch.from_numpy(np.stack([image.resize(size, Image.Resampling.BICUBIC) for image in images]))


def assert_close(actual, expected, max_mean_error=0.1, max_error=2):
    assert actual.dtype == torch.uint8
    assert actual.shape == expected.shape
    assert actual.is_contiguous()
    errors = (actual.cpu().float() - expected).abs().flatten(1)
    assert errors.mean(1).max() <= max_mean_error
    assert errors.max() <= max_error


@pytest.fixture
def fast_device(monkeypatch):
    monkeypatch.setattr(device_pixel_check, "is_faster_than_host", lambda *_: True)


@pytest.fixture(params=DEVICES)
def device_loader(request, fast_device):
    pytest.importorskip("torchcodec")
    device = torch.device(request.param)
    return PixelLoader(device, DeviceStacker(device))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 260), st.integers(1, 96), st.integers(96, 400), st.sampled_from(["RGB", "L", "P"]))
def test_pixels_equal_those_of_pillow_up_to_rounding(width, height, resolution, mode):
    files = [encode_image(create_noise(width, height).convert(mode), compress_level=1)]
    expected = preprocess_with_pillow(files, resolution)
    assert_close(preprocess(HOST_LOADER, files, resolution), expected)
    assert_close(DeviceStacker(CPU).stack_pixels([load_image(files[0], resolution)], resolution), expected)


@pytest.mark.parametrize("resolution", [112, 192, 266])
def test_pixels_do_not_depend_on_the_batch(resolution):
    pixels = preprocess(HOST_LOADER, MIXED_FILES, resolution)
    # Pillow reduces a tall image vertically first, which rounds differently.
    assert_close(pixels, preprocess_with_pillow(MIXED_FILES, resolution), max_mean_error=0.3)
    assert torch.equal(pixels, torch.cat([preprocess(HOST_LOADER, [f], resolution) for f in MIXED_FILES]))


def test_unusual_images_equal_their_plain_equivalents(unusual_images):
    unusual_files, plain_files = zip(*unusual_images.values(), strict=True)
    assert_close(preprocess(HOST_LOADER, unusual_files, 128), preprocess(HOST_LOADER, plain_files, 128), 1)


@pytest.mark.parametrize("size", [(640, 480), (521, 403), (801, 771)])
def test_pixels_do_not_depend_on_the_other_resolutions_in_use(size):
    files = [encode_image(create_photo(*size), "JPEG")]
    low_pixels = preprocess(HOST_LOADER, files, 192)
    averaged_pixels = preprocess(HOST_LOADER, files, 192, hint=[192, 400])
    assert_close(averaged_pixels, low_pixels, max_mean_error=0.6, max_error=24)
    assert abs(averaged_pixels.float().mean() - low_pixels.float().mean()) < 0.1
    assert torch.equal(preprocess(HOST_LOADER, files, 400, hint=[192]), preprocess(HOST_LOADER, files, 400))


def test_loaded_image_has_its_upright_size_and_bounded_pixels():
    rotated = load_image(HOST_FILES["rotated"], 192)
    assert (rotated.width, rotated.height, rotated.pixels.shape) == (404, 520, (260, 202, 3))
    strip = load_image(encode_image(Image.new("RGB", (20_000, 3))), 192)
    assert (strip.width, strip.height, strip.pixels.shape) == (20_000, 3, (3, 384, 3))


def test_one_pixel_line_in_a_large_image_stays_visible():
    files = []
    for column in range(1000, 1008):
        image = Image.new("L", (2000, 1200))
        image.paste(255, (column, 0, column + 1, 1200))
        files += [encode_image(image, compress_level=1), encode_image(image, "JPEG", quality=100)]
    row_sums = preprocess(HOST_LOADER, files, 192)[:, 96, :, 0].sum(1)
    assert row_sums.min() >= 0.9 * 255 * 192 / 2000


def test_load_function_and_its_result_can_cross_processes():
    load = pickle.loads(pickle.dumps(HOST_LOADER.get_load_function([112, 224])))
    image = pickle.loads(pickle.dumps(load(JPEG)))
    assert torch.equal(HOST_LOADER.stack_pixels([image], 224), preprocess(HOST_LOADER, [JPEG], 224))


def test_only_standard_jpegs_are_left_to_the_device():
    assert all(load_image(file, 192, defer_jpeg=True).pixels is None for file in STANDARD_JPEGS)
    deferred_names = [name for name, file in HOST_FILES.items() if load_image(file, 192, True).pixels is None]
    assert deferred_names == []


@pytest.mark.parametrize(
    "file",
    [
        JPEG[:9000],
        JPEG[:9000] + END_MARKER,
        JPEG[:9000] + bytes(500_000) + END_MARKER,
        JPEG[:9000] + JPEG[12_000:],
        JPEG.replace(b"\xff\xc0\x00\x11", b"\xff\xc0\x00\x03"),
        JPEG.replace(b"\xff\xda\x00\x0c", b"\xff\xda\x00\x02"),
    ],
    ids=["cut", "terminated", "padded", "gap", "frame-header", "scan-header"],
)
def test_damaged_jpeg_has_the_same_error_on_every_path(file):
    messages = set()
    for load in (decode_image, validate_image, lambda data: load_image(data, 192, defer_jpeg=True)):
        with pytest.raises(InvalidImageError, match="truncated or damaged") as error:
            load(file)
        messages.add(str(error.value))
    assert len(messages) == 1


def test_device_agrees_with_the_host(device_loader, monkeypatch):
    assert device_loader.resizes_on_device
    assert device_loader.decodes_on_device
    monkeypatch.setattr(pixel_stackers, "MAX_CHUNK_PIXELS", 300_000)
    monkeypatch.setattr(device_loader, "_record_failure", lambda error: pytest.fail(repr(error)))
    images = [device_loader.load_image(file, [112, 224]) for file in MIXED_FILES]
    for resolution in (112, 224, 384):
        pixels = device_loader.stack_pixels(images, resolution)
        expected = preprocess_with_pillow(MIXED_FILES, resolution)
        assert_close(pixels, expected, *device_pixel_check.MAX_DECODING_ERRORS)
        assert torch.equal(pixels[-1:], device_loader.stack_pixels(images[-1:], resolution))


def test_device_decodes_an_image_once_for_two_resolutions(device_loader, monkeypatch):
    images = [device_loader.load_image(JPEG, [112, 224])]
    device_loader.stack_pixels(images, 112)
    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", lambda *_, **__: pytest.fail("decoded again"))
    device_loader.stack_pixels(images, 224)


def raise_error(*_, **__):
    raise RuntimeError("nvJPEG failed")


def test_host_takes_over_a_failed_batch_and_then_all_batches(device_loader, monkeypatch):
    expected = preprocess(HOST_LOADER, MIXED_FILES, 192)
    for _ in range(2):  # A success resets the failure count.
        preprocess(device_loader, [JPEG], 192)
        with monkeypatch.context() as patch:
            patch.setattr("torchcodec.decoders.decode_jpeg", raise_error)
            for _ in range(MAX_CONSECUTIVE_FAILURES - 1):
                assert torch.equal(preprocess(device_loader, MIXED_FILES, 192).cpu(), expected)
    assert device_loader.decodes_on_device
    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", raise_error)
    assert torch.equal(preprocess(device_loader, MIXED_FILES, 192).cpu(), expected)
    assert device_loader.load_image(JPEG, [192]).pixels is not None


@pytest.mark.parametrize("fault", [raise_error, lambda planes: planes.flip(0), lambda planes: planes[:, 1:]])
def test_faulty_decoder_is_not_used(fault, fast_device, monkeypatch):
    decoders = pytest.importorskip("torchcodec.decoders")
    decode_jpeg = decoders.decode_jpeg
    monkeypatch.setattr(decoders, "decode_jpeg", lambda files, **_: list(map(fault, decode_jpeg(files))))
    loader = PixelLoader(CPU, DeviceStacker(CPU))
    assert (loader.resizes_on_device, loader.decodes_on_device) == (True, False)
    assert_close(preprocess(loader, [JPEG], 192), preprocess_with_pillow([JPEG], 192))


def test_slow_decoder_is_not_used(monkeypatch):
    pytest.importorskip("torchcodec")
    monkeypatch.setattr(device_pixel_check, "_measure_seconds", lambda function: 1.0)
    for thread_count, expected in ((2, True), (64, False)):
        monkeypatch.setattr(device_pixel_check, "DEFAULT_THREAD_COUNT", thread_count)
        assert PixelLoader(CPU, DeviceStacker(CPU)).decodes_on_device == expected


def test_faulty_resizing_is_not_used(monkeypatch):
    resize = pixel_stackers.resize_on_device
    monkeypatch.setattr(pixel_stackers, "resize_on_device", lambda *arguments: resize(*arguments) + 1)
    loader = PixelLoader(CPU, DeviceStacker(CPU))
    assert (loader.resizes_on_device, loader.decodes_on_device) == (False, False)
    assert torch.equal(preprocess(loader, [JPEG], 192), preprocess(HOST_LOADER, [JPEG], 192))
