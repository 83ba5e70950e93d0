"""Measures the CPU time to decode and resize an image on one thread, beside plain Pillow.

    python benchmarks/decoding.py PHOTO

PHOTO is resized to each input size, so it should have at least 1920 x 1080 pixels. The last column is
`validate_image`, which reads all compressed data and is therefore the lower bound for a JPEG decoder.
"""

import io
import sys
import time
import timeit
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image

from sprompts.data.images import validate_image
from sprompts.hardware.allocator import retain_freed_memory
from sprompts.inference.pixel_loader import PixelLoader

# The format, the width and height, the JPEG quality, the resolution, and the batch size.
CASES = [
    ("PNG", (32, 32), 85, 128, 128),
    ("JPEG", (32, 32), 85, 128, 128),
    ("JPEG", (227, 227), 85, 192, 32),
    ("JPEG", (640, 480), 60, 192, 16),
    ("JPEG", (640, 480), 85, 192, 16),
    ("JPEG", (640, 480), 85, 384, 8),
    ("JPEG", (1920, 1080), 60, 192, 8),
    ("JPEG", (1920, 1080), 85, 192, 8),
    ("JPEG", (1920, 1080), 85, 384, 4),
    ("PNG", (1920, 1080), 85, 192, 1),
]
LOADER = PixelLoader(torch.device("cpu"))


def preprocess_with_pillow(files: list[bytes], resolution: int) -> None:
    arrays = []
    for file in files:
        image = Image.open(io.BytesIO(file))
        image.draft(None, (resolution, resolution))
        resized = image.resize((resolution, resolution), Image.Resampling.BICUBIC, reducing_gap=3.0)
        arrays.append(np.asarray(resized))
    np.stack(arrays)


def preprocess_with_loader(files: list[bytes], resolution: int) -> None:
    LOADER.stack_pixels([LOADER.load_image(file, [resolution]) for file in files], resolution)


def validate_files(files: list[bytes], resolution: int) -> None:
    for file in files:
        validate_image(file)


def measure_microseconds(
    preprocess: Callable[[list[bytes], int], None], files: list[bytes], resolution: int
) -> float:
    seconds = timeit.repeat(lambda: preprocess(files, resolution), timer=time.process_time, number=1)
    return 1e6 * min(seconds) / len(files)


def main(photo_path: str) -> None:
    torch.set_num_threads(1)
    retain_freed_memory()
    photo = Image.open(photo_path).convert("RGB")
    print("| input | KB | resolution | Pillow, µs | sprompts, µs | ratio | validation, µs |")
    print("| --- " * 7 + "|")
    for image_format, size, quality, resolution, batch_size in CASES:
        stream = io.BytesIO()
        photo.resize(size, reducing_gap=2.0).save(stream, image_format, quality=quality, icc_profile=None)
        files = [stream.getvalue()] * batch_size
        pillow_time, loader_time, validation_time = (
            measure_microseconds(preprocess, files, resolution)
            for preprocess in (preprocess_with_pillow, preprocess_with_loader, validate_files)
        )
        print(
            f"| {size[0]} x {size[1]} {image_format} | {len(files[0]) / 1000:.0f} | {resolution} "
            f"| {pillow_time:.0f} | {loader_time:.0f} | {loader_time / pillow_time:.2f} "
            f"| {validation_time:.0f} |"
        )


if __name__ == "__main__":
    main(sys.argv[1])
