"""Renders the demo's three domains from the handwritten digits and two photos bundled with scikit-learn."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_digits, load_sample_images

# With these sizes the demo makes 555 forward passes. On two cores without bf16 they take 45 s, and training
# one domain's prompts takes another minute.
DIGITS = (0, 1, 2, 3, 4)
TRAIN_IMAGES_PER_CLASS = 12
TEST_IMAGES_PER_CLASS = 5
RESOLUTION = 96

type Renderer = Callable[[Image.Image, np.random.Generator], Image.Image]
"""Renders a stroke mask in the style of one domain."""


def write_digit_domains(root: Path) -> None:
    """Write `root/<domain>/{train,test}/<digit>/<scan index>.png`. No scan is used twice."""
    dataset = load_digits()
    rng = np.random.default_rng(0)
    photos = [Image.fromarray(photo).reduce(2) for photo in load_sample_images().images]
    renderers: dict[str, Renderer] = {
        "chalk": _render_chalk,
        "paper": _render_paper,
        "photo": partial(_render_on_photo, photos),
    }
    splits = ["train"] * TRAIN_IMAGES_PER_CLASS + ["test"] * TEST_IMAGES_PER_CLASS
    for digit in DIGITS:
        unused_indices = iter(rng.permutation(np.flatnonzero(dataset.target == digit)))
        for domain, render in renderers.items():
            for split in splits:
                index = next(unused_indices)
                path = root / domain / split / str(digit) / f"{index}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                render(_create_stroke_mask(dataset.images[index]), rng).save(path)


def _create_stroke_mask(scan: np.ndarray) -> Image.Image:
    """Upscale an 8 x 8 `scan` with values from 0 to 16 to a mask with a margin and sharp edges."""
    padded = Image.fromarray(np.pad(scan * 255 / 16, 2).astype(np.uint8))
    upscaled = padded.resize((RESOLUTION, RESOLUTION), Image.Resampling.BICUBIC)
    return upscaled.point(lambda value: min(max(3 * (value - 70), 0), 255))


def _render_chalk(mask: Image.Image, rng: np.random.Generator) -> Image.Image:
    grain = rng.uniform(0.6, 1, (RESOLUTION, RESOLUTION))
    textured_mask = Image.fromarray((np.asarray(mask) * grain).astype(np.uint8))
    return ImageOps.colorize(textured_mask, black="#12301f", white="white")


def _render_paper(mask: Image.Image, rng: np.random.Generator) -> Image.Image:
    page = Image.new("RGB", mask.size, "#fbf7ea")
    for line_y in range(rng.integers(16), RESOLUTION, 16):
        page.paste("#a9c4e4", (0, line_y, RESOLUTION, line_y + 1))
    page.paste("#1b2a80", mask=mask)
    return page


def _render_on_photo(
    photos: Sequence[Image.Image], mask: Image.Image, rng: np.random.Generator
) -> Image.Image:
    photo = photos[int(rng.integers(len(photos)))]
    left = int(rng.integers(photo.width - RESOLUTION))
    top = int(rng.integers(photo.height - RESOLUTION))
    crop = photo.crop((left, top, left + RESOLUTION, top + RESOLUTION))
    crop.paste("#ff30d0", mask=mask)
    return crop
