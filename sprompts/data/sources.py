"""Converts the images that the Python API accepts (paths, bytes, files, images, arrays) to file content."""

import io
import os
import threading
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from PIL import Image

from sprompts.core.names import convert_to_name, unwrap_scalar
from sprompts.data.arrays import convert_array, is_numeric_array
from sprompts.data.decoding.orientation import copy_upright
from sprompts.data.images import MAX_BYTES, validate_image
from sprompts.data.labeled_files import read_image_file
from sprompts.data.lazy_samples import LazySamples
from sprompts.errors import InvalidImageError, InvalidNameError, SpromptsError


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    def __array__(self) -> Any: ...


type FilePath = str | os.PathLike[str]
type ImageSource = FilePath | bytes | IO[bytes] | Image.Image | Array
type Label = str | int | float | Enum | Array
type LabeledImages = Iterable[tuple[ImageSource, Label] | tuple[ImageSource, Label, Label | None]]

PATH_TYPES = (str, os.PathLike)

_BYTES_TYPES = (bytes, bytearray, memoryview)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "F", "I", "I;16B", "I;16L")
# Pillow loads a file lazily on first use, and one image may be passed to several decoding threads.
_PIL_LOAD_LOCK = threading.Lock()
# A child that is forked while another thread holds the lock could never acquire it.
os.register_at_fork(
    before=_PIL_LOAD_LOCK.acquire,
    after_in_parent=_PIL_LOAD_LOCK.release,
    after_in_child=_PIL_LOAD_LOCK.release,
)


class LabeledSource(NamedTuple):
    source: ImageSource
    label: str
    group: str | None


class SourceSamples(LazySamples[LabeledSource]):
    """Samples from `(image, label)` pairs and `(image, label, group)` triples.

    An image is read on access, unless it may change before that.
    """

    def __init__(self, items: LabeledImages) -> None:
        super().__init__([_parse_item(index, item, items) for index, item in enumerate(items)])

    def _read_image(self, index: int) -> bytes:
        return read_image_source(self.items[index].source)

    def validate_images(self) -> None:
        """Raise an `InvalidImageError` that names the index of the first invalid image, if there is one.

        A decoding error from training does not name the image, so callers use this after one.
        """
        for index in range(len(self)):
            try:
                validate_image(self._read_image(index))
            except InvalidImageError as error:
                raise build_indexed_error(index, error) from None


def build_indexed_error(index: int, error: InvalidImageError) -> InvalidImageError:
    """Return a copy of `error` that names the image's index in the caller's list."""
    return InvalidImageError(f"The image at index {index} is invalid: {error}.")


def convert_to_group(value: Any) -> str | None:
    """Return `value` as a name, or None for None, empty text and NaN, which is pandas' missing value."""
    scalar = unwrap_scalar(value)
    is_missing = scalar is None or (isinstance(scalar, str | float) and (scalar == "" or scalar != scalar))
    return None if is_missing else convert_to_name(value)


def is_single_image(value: object) -> bool:
    """Return whether `value` is one image and not an iterable of images. Text and bytes are iterable too."""
    if is_numeric_array(value):
        return getattr(value, "ndim", 0) < 4
    is_iterable = hasattr(value, "__iter__") or hasattr(value, "__getitem__")
    return not is_iterable or isinstance(value, (*PATH_TYPES, *_BYTES_TYPES)) or _is_open_file(value)


def list_image_sources(images: Iterable[Any]) -> list[Any]:
    """Return the items of `images`, with each transient one replaced by its bytes or by its error."""
    sources = []
    for image in images:
        try:
            sources.append(read_image_source(image) if _is_transient(image, images) else image)
        except InvalidImageError as error:
            sources.append(error)
    return sources


def read_image_source(source: ImageSource) -> bytes:
    """Return `source` as the content of an image file. Raises `InvalidImageError` if it cannot be read."""
    if isinstance(source, _BYTES_TYPES):
        return bytes(source)
    if isinstance(source, Image.Image):
        return _encode_losslessly(source)
    if is_numeric_array(source):
        return read_image_source(convert_array(source))
    if _is_open_file(source):
        return _read_open_file(source)
    if not isinstance(source, PATH_TYPES):
        raise InvalidImageError(
            "an image must be a path, bytes, a binary file, a PIL image, or an array or tensor of numbers, "
            f"not {type(source).__name__}"
        )
    try:
        return read_image_file(Path(source))
    except OSError as error:
        raise InvalidImageError(f"the file {source} cannot be read: {error.strerror}") from None


def _parse_item(index: int, item: Any, items: LabeledImages) -> LabeledSource:
    # Text or an array of two rows would also unpack into two values.
    values = () if is_single_image(item) else tuple(item)
    if len(values) not in (2, 3):
        raise SpromptsError(
            f"The item at index {index} is a {type(item).__name__}, not an (image, label) pair "
            "or an (image, label, group) triple."
        )
    source, label = values[:2]
    try:
        source = read_image_source(source) if _is_transient(source, items) else source
    except InvalidImageError as error:
        raise build_indexed_error(index, error) from None
    try:
        group_name = convert_to_group(values[2]) if len(values) == 3 else None
    except InvalidNameError as error:
        raise InvalidNameError(f"The group at index {index} is invalid: {error}.") from None
    return LabeledSource(source, convert_to_name(label), group_name)


def _is_transient(source: object, container: Iterable[Any]) -> bool:
    """Return whether `source` must be read before the next item is taken from `container`.

    Threads cannot share a file's position. An iterator may refill one array, or seek in one PIL image.
    """
    if _is_open_file(source):
        return True
    if not isinstance(container, Iterator):
        return False
    return is_numeric_array(source) or getattr(source, "is_animated", False)


def _is_open_file(value: object) -> bool:
    return hasattr(value, "read") and not isinstance(value, PATH_TYPES)


def _read_open_file(file: Any) -> bytes:
    """Return the content of `file`, from its start if it is seekable, as `Image.open` reads it."""
    if isinstance(file, io.TextIOBase):
        raise InvalidImageError("the file is open in text mode; open it with 'rb'")
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidImageError(f"the open file cannot be read: {error}") from None
    if not isinstance(content, bytes):
        raise InvalidImageError(f"the open file's `read` returns {type(content).__name__}, not bytes")
    return content


def _encode_losslessly(image: Image.Image) -> bytes:
    """Encode `image` as PNG or TIFF, so that it decodes to the same pixels as the file that it came from."""
    stream = io.BytesIO()
    try:
        with _PIL_LOAD_LOCK:
            image = copy_upright(image)
        if image.mode in _TIFF_MODES:
            image.save(stream, "TIFF")
        else:
            if image.mode not in _PNG_MODES:
                image = image.convert("RGBA" if image.has_transparency_data else "RGB")
            image.save(stream, "PNG", compress_level=1)
    except Exception as error:  # Codecs report damaged data with almost any exception type.
        raise InvalidImageError(f"the PIL image cannot be read ({error})") from error
    return stream.getvalue()
