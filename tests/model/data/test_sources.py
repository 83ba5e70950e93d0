"""Arrays, tensors and open files as images, and NumPy scalars and enum members as names."""

import io
import os
import sys
from enum import Enum
from types import ModuleType

import numpy as np
import pytest
import torch
from fixtures.tiny_backbones import encode_png
from PIL import Image, ImageSequence

from sprompts import Model, SpromptsError
from sprompts.data.images import decode_image
from sprompts.data.sources import SourceSamples, read_image_source

PIXELS = np.random.default_rng(0).integers(256, size=(12, 10, 3), dtype=np.uint8)
PNG = encode_png(PIXELS)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)
Kind = Enum("Kind", {"DOG": "dog", "CAT": "cat"}, type=str)


def read_pixels(source):
    return np.asarray(decode_image(read_image_source(source)))


@pytest.fixture(scope="module")
def model(tiny_clip, make_samples):
    """A model with the domains 7 and `dog`, trained on arrays and on open files with enum labels."""
    trained_model = Model(backbone=tiny_clip, device="cpu", epochs=np.int64(0), seed=np.int64(1))
    samples = make_samples(0, classes=(Kind.DOG, Kind.CAT))
    trained_model.learn(np.int64(7), [(read_pixels(image), label) for image, label, _ in samples])
    trained_model.learn(Kind.DOG, ((io.BytesIO(image), label) for image, label, _ in make_samples(1)))
    return trained_model


@pytest.mark.parametrize(
    "source",
    [
        PIXELS,
        PIXELS.astype(np.int64),
        PIXELS.astype(np.float32),
        PIXELS / 255,
        np.dstack([PIXELS, np.full((12, 10), 255, np.uint8)]),
        np.frombuffer(PNG, np.uint8),
        memoryview(PNG),
        TENSOR,
        (TENSOR / 255).requires_grad_(),
        (TENSOR / 255).half(),
        TENSOR.bfloat16(),
    ],
    ids=range(11),
)
def test_array_is_one_image_with_the_pixels_of_its_file(model, source):
    np.testing.assert_array_equal(read_pixels(source), PIXELS)
    assert model.predict(source) == model.predict(PNG)


def test_grayscale_array_has_the_pixels_of_its_file():
    gray = PIXELS[..., 0]
    for source in (gray, gray[..., None], gray[None] / 255):
        np.testing.assert_array_equal(read_pixels(source), np.dstack([gray] * 3))
    np.testing.assert_array_equal(read_pixels(gray > 99)[..., 0], (gray > 99) * 255)
    deep_gray = gray.astype(np.uint16) * 257
    np.testing.assert_array_equal(read_pixels(deep_gray), read_pixels(Image.fromarray(deep_gray)))


def test_array_of_four_dimensions_or_of_paths_is_an_iterable(model, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    expected = model.predict([PNG, PNG])
    assert model.predict(torch.stack([TENSOR, TENSOR])) == expected
    assert model.predict(np.array([str(tmp_path / "a.png")] * 2)) == expected


@pytest.mark.parametrize(
    ("source", "expected_cause"),
    [
        ((TENSOR / 255 - 0.5) / 0.25, "value range of the float32 array, -2 to 2"),
        (PIXELS / 100, "value range"),
        (PIXELS.astype(np.uint16) * 16, "value range of the uint16 array"),
        (np.full((8, 8), np.nan), "nan to nan"),
        (np.zeros((3, 9, 3), np.uint8), "first or its last axis"),
        (np.zeros((5, 8, 8), np.uint8), "pass list"),
        (np.zeros((0, 8)), r"shape \(0, 8\)"),
        (io.StringIO("text"), "open it with 'rb'"),
        (None, "not NoneType"),
    ],
    ids=range(9),
)
def test_ambiguous_image_raises_one_error_with_its_cause(model, source, expected_cause):
    with pytest.raises(SpromptsError, match=expected_cause):
        model.predict(source)


def test_color_array_is_rejected_in_a_program_that_imports_opencv(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", ModuleType("cv2"))
    with pytest.raises(SpromptsError, match="RGB or BGR"):
        read_image_source(PIXELS)
    np.testing.assert_array_equal(read_pixels(TENSOR), PIXELS)
    gray = np.dstack([PIXELS[..., 0]] * 3)
    np.testing.assert_array_equal(read_pixels(gray), gray)


def test_open_file_is_one_image(model, tmp_path):
    expected = model.predict(PNG)
    buffer = io.BytesIO()
    buffer.write(PNG)
    assert model.predict(buffer) == expected
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, PNG)
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as pipe:
        assert model.predict(pipe) == expected

    def generate_files():
        with io.BytesIO(PNG) as file:
            yield file
        yield file

    prediction, error = model.predict(generate_files())
    assert prediction == expected
    assert "closed file" in str(error)


def test_iterator_that_reuses_one_object_gives_distinct_images(model):
    frames = [PIXELS, 255 - PIXELS]
    expected = model.predict(frames)
    assert expected[0] != expected[1]

    def refill_buffer():
        buffer = np.empty_like(PIXELS)
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert model.predict(refill_buffer()) == expected
    tiff = io.BytesIO()
    Image.fromarray(frames[0]).save(tiff, "TIFF", save_all=True, append_images=[Image.fromarray(frames[1])])
    assert model.predict(ImageSequence.Iterator(Image.open(tiff))) == expected
    samples = SourceSamples((buffer, "a") for buffer in refill_buffer())
    np.testing.assert_array_equal([read_pixels(sample.image) for sample in samples], frames)


def test_numbers_and_enum_members_are_names(model):
    assert [(session.domain, session.classes) for session in model.sessions.values()] == [
        ("7", ("dog", "cat")),
        ("dog", ("a", "b")),
    ]
    for domain in (7, 7.0, np.int64(7), torch.tensor(7)):
        assert model.predict(PNG, domain=domain).domain == "7"
    assert [result.domain for result in model.predict([PNG] * 2, domain=Kind.DOG)] == ["dog", "dog"]
    assert [result.domain for result in model.predict([PNG] * 2, domain=[7, Kind.DOG])] == ["7", "dog"]
    assert SourceSamples([(PNG, np.array([3]))]).labels == ["3"]


@pytest.mark.parametrize("pairs", [["ab"], [PIXELS[:2]], [(PNG, "a", 1, 2)], {"a.png": "dog"}], ids=range(4))
def test_item_that_is_not_a_pair_is_rejected(pairs):
    with pytest.raises(SpromptsError, match=r"index 0 .* not an \(image, label\) pair"):
        SourceSamples(pairs)


def test_third_item_is_an_optional_group():
    groups = [np.int64(0), 7.0, " clip", None, "", float("nan")]
    samples = SourceSamples([*((PNG, "a", group) for group in groups), (PNG, "a")])
    assert samples.groups == ["0", "7", "clip", None, None, None, None]
    assert list(samples[1:3]) == [(PNG, "a", "7"), (PNG, "a", "clip")]
    with pytest.raises(SpromptsError, match="group at index 1 is invalid"):
        SourceSamples([(PNG, "a"), (PNG, "a", [1, 2])])
