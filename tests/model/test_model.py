"""`Model` as a standalone Python API: image sources, saving and loading."""

import io
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageCms
from safetensors import safe_open
from safetensors.numpy import load, save, save_file

from sprompts import Model, SpromptsError
from sprompts.core.export import Export, read_export, write_export
from sprompts.data.images import decode_image
from sprompts.data.sources import read_image_source
from sprompts.model import METHODS

EXIF_ORIENTATION_TAG = 0x0112


@pytest.fixture(scope="module")
def model(tiny_clip, make_samples):
    """A model with the sessions 1 (day) and 2 (night)."""
    trained_model = Model(backbone=tiny_clip, device="cpu", epochs=0)
    trained_model.learn("day", make_samples(0))
    trained_model.learn("night", make_samples(1))
    return trained_model


@pytest.fixture
def export_path(model, tmp_path):
    path = tmp_path / "m.safetensors"
    model.save(path)
    return path


@pytest.mark.parametrize("method", METHODS)
def test_loaded_model_predicts_and_trains_like_the_saved_model(method, tiny_clip, make_samples, tmp_path):
    options = {"device": "cpu", "epochs": 1}
    saved_model = Model(method=method, backbone=tiny_clip, **options)
    saved_model.learn("day", make_samples(0))
    saved_model.save(tmp_path / "m")
    loaded_model = Model.load(str(tmp_path / "m"), **options)
    images = [sample.image for sample in make_samples(0, 2, seed=1)]
    assert loaded_model.predict(images) == saved_model.predict(images)
    for model in (saved_model, loaded_model):
        assert model.learn("DAY", make_samples(0, 4, "abc", seed=2)).details.total_sample_count == 28
    for actual, expected in zip(loaded_model.predict(images), saved_model.predict(images), strict=True):
        # The last bit of MKL's results depends on the memory alignment of a loaded tensor.
        assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-5)
        assert replace(actual, confidence=expected.confidence, top=expected.top) == expected
    assert list(loaded_model.sessions) == [2]
    assert loaded_model.learn("day", make_samples(0), fresh=True).classes == ("a", "b")


def test_every_image_source_type_gives_the_same_prediction(model, make_samples, tmp_path):
    image_bytes = make_samples(1, seed=1)[-1].image
    path = tmp_path / "a.png"
    path.write_bytes(image_bytes)
    expected = model.predict(image_bytes)
    assert (expected.domain, expected.label) == ("night", "b")
    assert [model.predict(source) for source in (path, str(path), Image.open(path))] == [expected] * 3
    prediction, missing_file_error, type_error = model.predict(iter([path, tmp_path / "missing", 3]), "day")
    assert prediction.domain == "day"
    assert "cannot be read" in str(missing_file_error)
    assert "not int" in str(type_error)
    with pytest.raises(SpromptsError, match="cannot be read"):
        model.predict("missing.png")
    with pytest.raises(SpromptsError, match="2 images and 1 domains"):
        model.predict([path, path], ["day"])


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [(mode, "PNG") for mode in ("1", "L", "LA", "P", "RGBA", "I;16")]
    + [("RGB", "JPEG"), ("CMYK", "JPEG"), ("F", "TIFF"), ("I", "TIFF"), ("RGB", "TIFF"), ("P", "GIF")],
)
def test_pil_image_decodes_like_its_file(mode, file_format):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 20, 4), dtype=np.uint8))
    image = image.convert("L").convert(mode) if mode in ("I;16", "F", "I") else image.convert(mode)
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    buffer = io.BytesIO()
    image.save(buffer, file_format, exif=exif, icc_profile=profile if mode == "RGB" else None)
    actual = decode_image(read_image_source(Image.open(buffer)))
    assert np.array_equal(actual, decode_image(buffer.getvalue()))


def test_errors_identify_the_invalid_image_or_option(model, make_samples, tmp_path, caplog):
    empty_model = Model(model.options)
    pairs = [*make_samples(2), (b"junk", "a")]
    with pytest.raises(SpromptsError, match="index 16 is invalid"):
        empty_model.learn("fog", pairs)
    with pytest.raises(SpromptsError, match="nothing to write"):
        empty_model.save(tmp_path / "m")
    with pytest.raises(SpromptsError, match="one of one-pass"):
        Model(method="onepass")
    for index, (image, label, *_) in enumerate(pairs):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{index}.png").write_bytes(image)
    assert empty_model.learn("fog", tmp_path).sample_count == 16
    assert "16.png" in caplog.text


def test_export_is_private_and_replaced_only_with_overwrite(model, export_path):
    assert export_path.stat().st_mode & 0o777 == 0o600
    export_path.write_text("existing")
    with pytest.raises(SpromptsError, match="exists already"):
        model.save(export_path)
    assert export_path.read_text() == "existing"
    model.save(export_path, overwrite=True)
    assert list(read_export(export_path).sessions) == [1, 2]
    assert list(export_path.parent.iterdir()) == [export_path]
    with pytest.raises(SpromptsError, match="No such file"):
        model.save(export_path.parent / "missing" / "m")


def test_truncated_or_bit_flipped_export_is_rejected(export_path):
    data = export_path.read_bytes()
    rng = random.Random(0)
    padded_header = data[8 : 8 + int.from_bytes(data[:8], "little")]
    header_end = 8 + len(padded_header.rstrip())
    offsets = [
        *range(9),
        *rng.sample(range(header_end), 300),
        *rng.sample(range(header_end + 8, len(data)), 30),
    ]
    for offset in offsets:
        flipped_byte = bytes([data[offset] ^ 1 << rng.randrange(8)])
        for corrupt_data in (data[:offset], data[:offset] + flipped_byte + data[offset + 1 :]):
            export_path.write_bytes(corrupt_data)
            with pytest.raises(SpromptsError, match=export_path.name):
                read_export(export_path)


def test_other_safetensors_files_and_format_versions_are_rejected(export_path):
    with safe_open(export_path, "numpy") as file:
        future_metadata = file.metadata() | {"version": "2"}
    for metadata, expected_message in [(None, "not an export"), (future_metadata, "format version 2")]:
        save_file({"weight": np.zeros(3)}, export_path, metadata)
        with pytest.raises(SpromptsError, match=expected_message):
            read_export(export_path)


def generate_invalid_fields(session):
    """Yield changes to `session`: each tensor missing, truncated, of another rank or NaN, then each field."""
    for field in ("tensors", "statistics"):
        tensors = load(getattr(session, field))
        for key, tensor in tensors.items():
            yield {field: save({other: tensors[other] for other in tensors if other != key})}
            for replacement in (
                tensor[..., :-1].copy(),
                tensor[None],
                np.full(tensor.shape, np.nan, np.float32),
            ):
                yield {field: save(tensors | {key: replacement})}
    yield from [{"classes": ("a",)}, {"classes": ("a", "A")}, {"classes": ("a", 3)}, {"domain": "\x1b"}]
    yield {"sample_count": 2**40}
    for details_json in ({}, {"seen": 16}, []):
        # `SessionDetails` cannot represent all of these values, so a stub writes them.
        yield {"details": SimpleNamespace(to_json=details_json.copy)}


def test_export_with_an_invalid_session_activates_nothing(model, export_path):
    empty_model = Model(model.options)
    for invalid_fields in generate_invalid_fields(model.sessions[2]):
        sessions = {1: model.sessions[1], 2: replace(model.sessions[2], **invalid_fields)}
        write_export(export_path, Export(model.identity, sessions), overwrite=True)
        with pytest.raises(SpromptsError, match=r"not a valid export|unusable session of night"):
            empty_model.import_sessions(read_export(export_path), export_path)
    assert not empty_model.sessions
