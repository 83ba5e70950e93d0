"""The result of detecting a dataset's layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sprompts.data.labeled_files import DomainFiles


@dataclass(frozen=True)
class DetectedLayout:
    """The domains under a dataset root, and the properties of its layout."""

    name: str
    domain_loaders: Mapping[str, Callable[[], DomainFiles]]
    """For each domain name, a function that lists its files, so that an omitted domain is never scanned."""
    default_unseen: tuple[str, ...] = ()
    """The domains that the layout reserves for testing."""
    notes: tuple[str, ...] = ()
    """Sentences for the user, such as which directories were ignored."""
    has_published_splits: bool = False
    """The splits are those of a published benchmark, and are not checked for leakage."""
    is_video: bool = False
    """The images are video frames. Adjacent ones are nearly identical, so a random split would leak."""
