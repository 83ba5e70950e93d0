"""The resolutions of `one-pass` on a backbone."""

from typing import NamedTuple, Self

from sprompts.backbones.vit import Vit
from sprompts.core.options import Speed

REFERENCE_GRID_SIZE = 14
GRID_SIZES: dict[Speed, tuple[int, int]] = {"exact": (14, 14), "balanced": (8, 12), "fastest": (6, 9)}
"""Patches along each axis for thumbnails and for photos, on a backbone with `REFERENCE_GRID_SIZE`."""
INTERPOLATED_PHOTO_GRID_SIZES: dict[Speed, int] = {"exact": 18, "balanced": 12, "fastest": 9}
"""For a backbone that was trained on many grids."""
DETAIL_FACTORS: dict[Speed, tuple[float, ...]] = {
    "exact": (3 / 2, 2),
    "balanced": (3 / 2, 7 / 3),
    "fastest": (),
}
"""The multiples of the photo resolution that a session may use if they validate better."""
MAX_DETAIL_GRID_SIZE = 37
MAX_THUMBNAIL_PIXELS = 96 * 96
"""An image with at most this many pixels has too little detail to need the larger grid."""


class Resolutions(NamedTuple):
    """In pixels. Images are routed at `thumbnail` or `photo`, which may be equal on a single backbone."""

    thumbnail: int
    photo: int
    details: tuple[int, ...]
    """Above `photo`, in ascending order."""

    @classmethod
    def from_backbones(cls, thumbnail_vit: Vit, photo_vit: Vit, speed: Speed) -> Self:
        small_grid_size, large_grid_size = GRID_SIZES[speed]
        thumbnail = (
            _scale_grid_size(thumbnail_vit, small_grid_size, small_grid_size) * thumbnail_vit.patch_size
        )
        if photo_vit.interpolates_positions:
            grid_size = INTERPOLATED_PHOTO_GRID_SIZES[speed]
        else:
            grid_size = _scale_grid_size(photo_vit, large_grid_size, small_grid_size)
        if thumbnail_vit is not photo_vit:  # The resolution identifies the backbone.
            grid_size = max(grid_size, thumbnail // photo_vit.patch_size + 1)
        detail_grid_sizes = (round(factor * grid_size) for factor in DETAIL_FACTORS[speed])
        details = tuple(
            size * photo_vit.patch_size for size in detail_grid_sizes if size <= MAX_DETAIL_GRID_SIZE
        )
        return cls(thumbnail, grid_size * photo_vit.patch_size, details)

    def select_by_size(self, width: int, height: int) -> int:
        """Return `thumbnail` or `photo` for an image of `width` by `height` pixels."""
        return self.thumbnail if width * height <= MAX_THUMBNAIL_PIXELS else self.photo


def _scale_grid_size(vit: Vit, grid_size: int, min_grid_size: int) -> int:
    """Convert a grid size on `REFERENCE_GRID_SIZE` to `vit`. `min_grid_size` bounds large patches."""
    scaled_grid_size = round(grid_size * vit.reference_grid_size / REFERENCE_GRID_SIZE)
    return min(vit.reference_grid_size, max(min_grid_size, scaled_grid_size))
