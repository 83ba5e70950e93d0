"""The minimum size and the maximum class count of a training batch."""

from collections.abc import Collection, Mapping

from sprompts.core.names import get_name_key
from sprompts.errors import TooManyClassesError

MIN_IMAGES = 10
MIN_CLASSES = 2
MAX_CLASSES = 5_000
"""Fitting a head takes time that is cubic in the class count, and memory that is quadratic in it."""


def check_batch_size(
    class_counts: Mapping[str, int],
    known_classes: Collection[str] = (),
    known_sample_count: int = 0,
    *,
    normal_class: str | None = None,
) -> str | None:
    """Return the reason why a batch is too small to train on, or None if it is large enough.

    >>> check_batch_size({"ok": 500})
    'it has 1 class, and a session needs at least 2, unless `normal` (--normal) names that class'
    >>> check_batch_size({"ok": 3}, known_classes=["OK", "defect"], known_sample_count=200)

    Args:
        class_counts: The batch's image count for each label.
        known_classes: The classes of the parent session, which count toward the limits.
        known_sample_count: The number of images that the parent and its ancestors were trained on.
        normal_class: The normal class of the batch, or else of the parent. It may be the only class.

    Raises:
        TooManyClassesError: The batch and the parent together have more than `MAX_CLASSES` classes.
    """
    image_count = sum(class_counts.values())
    class_keys = {get_name_key(name) for name in (*class_counts, *known_classes)}
    class_count = len(class_keys)
    if not image_count:
        return "it has no images"
    if class_count > MAX_CLASSES:
        inherited = f", {len(known_classes):,} of them from its domain's session" if known_classes else ""
        raise TooManyClassesError(
            f"The batch has {class_count:,} classes{inherited}, and the limit is {MAX_CLASSES:,}; "
            "check that its labels name classes, not single images."
        )
    if normal_class is not None and get_name_key(normal_class) not in class_keys:
        return f"`normal` is {normal_class!r}, which is no class of the batch or of its parent session"
    if class_count < MIN_CLASSES and normal_class is None:
        return (
            f"it has {class_count} class, and a session needs at least {MIN_CLASSES}, "
            "unless `normal` (--normal) names that class"
        )
    total_image_count = image_count + known_sample_count
    if total_image_count < MIN_IMAGES:
        return f"it has {total_image_count} images, and a session needs at least {MIN_IMAGES}"
    return None
