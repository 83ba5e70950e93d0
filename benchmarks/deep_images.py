"""Measures accuracy on images with more than 8 bits per channel, and on classes that differ only in level.

    python benchmarks/deep_images.py DATA/pacs/photo [--validate] [--epochs N] [NAME ...]

Each encoding study stores the same photos in another way, trains on them and classifies the test photos.
Each level study ignores the photos' classes, and gives every second photo a higher absolute level.
NAME selects the studies whose names contain it. `--validate` splits the training photos in two and leaves the
test photos unread, for choosing the constants of `sprompts/data/decoding/tone_curve.py`.
`--epochs 0` skips prompt tuning, which takes most of the time.
"""

import argparse
import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import tifffile
from PIL import Image

from sprompts.core.session import Sample
from sprompts.data.labeled_files import LabeledFile, list_labeled_files
from sprompts.evaluation.runners.routing_ablations import require_predictions
from sprompts.model import Model

type Encoder = Callable[[Image.Image], bytes]


def encode_tiff(
    photo: Image.Image,
    dtype: str,
    black: float,
    white: float,
    mode: str = "L",
    stray_value: float | None = None,
    photometric: str | None = None,
) -> bytes:
    """Return a TIFF of `photo` with values from `black` to `white`, and one pixel set to `stray_value`."""
    values = black + np.asarray(photo.convert(mode)) / 255 * (white - black)
    if stray_value is not None:
        values[0, 0] = stray_value
    stream = io.BytesIO()
    samples = (values if dtype.startswith("float") else values.round()).astype(dtype)
    tifffile.imwrite(stream, samples, photometric=photometric)
    return stream.getvalue()


def encode_dark_pgm(photo: Image.Image) -> bytes:
    """Return a PGM of `photo` that uses a quarter of its declared 10 bits."""
    return b"P5 %d %d 1023\n" % photo.size + np.asarray(photo.convert("L")).astype(">u2").tobytes()


def build_encoder(dtype: str, black: float, white: float, **options: object) -> Encoder:
    return partial(encode_tiff, dtype=dtype, black=black, white=white, **options)


ENCODINGS: dict[str, Encoder] = {
    "8-bit gray": build_encoder("uint8", 0, 255),
    "12-bit, stuck pixel": build_encoder("uint16", 0, 4095, stray_value=65535),
    "float, no-data pixel": build_encoder("float32", 0, 1, stray_value=-9999),
    "16-bit WhiteIsZero": build_encoder("uint16", 65535, 0, photometric="miniswhite"),
    "10 bits in 16": build_encoder("uint16", 0, 1023),
    "dark 10-bit PGM": encode_dark_pgm,
    "thermal, 0.01 K": build_encoder("uint16", 29315, 30815),
    "thermal, kelvins": build_encoder("float32", 293.15, 308.15),
    "thermal, Celsius": build_encoder("float32", 20, 35),
    "thermal, raw counts": build_encoder("uint16", 7800, 8200),
    "8-bit color": build_encoder("uint8", 0, 255, mode="RGB"),
    "12-bit color in 16": build_encoder("uint16", 0, 4095, mode="RGB"),
}
LEVEL_PAIRS: dict[str, tuple[Encoder, Encoder]] = {
    "level +10 K, in 0.01 K": (build_encoder("uint16", 29315, 30815), build_encoder("uint16", 30315, 31815)),
    "level +10 K, in kelvins": (build_encoder("float32", 293, 308), build_encoder("float32", 303, 318)),
    "level +10 K, in Celsius": (build_encoder("float32", 20, 35), build_encoder("float32", 30, 45)),
    "level +1000 raw counts": (build_encoder("uint16", 7800, 8200), build_encoder("uint16", 8800, 9200)),
    "level x2, dark 12-bit": (build_encoder("uint16", 0, 400), build_encoder("uint16", 0, 800)),
}


def create_class_samples(files: Sequence[LabeledFile], encoder: Encoder) -> list[Sample]:
    return [Sample(encoder(Image.open(file.path)), file.label) for file in files]


def create_level_samples(files: Sequence[LabeledFile], encoders: tuple[Encoder, Encoder]) -> list[Sample]:
    return [
        Sample(encoders[index % 2](Image.open(file.path)), ("low", "high")[index % 2])
        for index, file in enumerate(files)
    ]


def measure_accuracy(model: Model, train_samples: Sequence[Sample], test_samples: Sequence[Sample]) -> float:
    model.activate_sessions({1: model.train_session("camera", train_samples)})
    predictions = require_predictions(model.predict([sample.image for sample in test_samples]))
    model.activate_sessions({})
    return fmean(
        prediction.label == sample.label for prediction, sample in zip(predictions, test_samples, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domain_directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    train_files = list_labeled_files(arguments.domain_directory / "train")
    if arguments.validate:
        test_files = train_files[1::2]
        train_files = train_files[::2]
    else:
        test_files = list_labeled_files(arguments.domain_directory / "test")
    studies = {name: partial(create_class_samples, encoder=encoder) for name, encoder in ENCODINGS.items()}
    studies |= {name: partial(create_level_samples, encoders=pair) for name, pair in LEVEL_PAIRS.items()}
    model = Model(backbone="ViT-B-32", epochs=arguments.epochs)
    for name, create_samples in studies.items():
        if not arguments.names or any(part in name for part in arguments.names):
            accuracy = measure_accuracy(model, create_samples(train_files), create_samples(test_files))
            print(f"{name}: {accuracy:.1%} of {len(test_files)} images", flush=True)


if __name__ == "__main__":
    main()
