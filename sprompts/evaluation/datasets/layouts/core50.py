"""The published layout of CORe50: `core50_128x128/s<N>/o<M>/C_<N>_<M>_<frame>.png`.

Each `s<N>` directory is one video recording, which is read as a domain.
"""

import re
from functools import partial
from pathlib import Path

from sprompts.data.directories import list_subdirectories
from sprompts.data.labeled_files import DomainFiles, LabeledFile, list_labeled_files
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.layouts.detected_layout import DetectedLayout
from sprompts.evaluation.datasets.presets import PRESETS

_CATEGORIES = (
    "plug adapter",
    "mobile phone",
    "scissors",
    "light bulb",
    "can",
    "glasses",
    "ball",
    "marker",
    "cup",
    "remote control",
)
# The classes are the 50 objects: o1 to o5 belong to the first category, o6 to o10 to the second, and so on.
_LABELS_BY_DIRECTORY = {f"o{index + 1}": f"{_CATEGORIES[index // 5]} {index % 5 + 1}" for index in range(50)}


def detect_layout(root: Path) -> DetectedLayout | None:
    """Return the domains under `root`, or None if it does not have this layout."""
    for directory in (root, root / "core50_128x128", root / "core50_350x350"):
        if any(directory.glob("s[0-9]*/o[0-9]*/C_*.png")):
            domain_loaders = {
                child.name: partial(_load_domain, child)
                for child in list_subdirectories(directory)
                if re.fullmatch(r"s\d+", child.name)
            }
            default_unseen = tuple(name for name in PRESETS["core50"].unseen if name in domain_loaders)
            return DetectedLayout(
                "core50", domain_loaders, default_unseen, has_published_splits=True, is_video=True
            )
    return None


def _load_domain(directory: Path) -> DomainFiles:
    files = []
    for file in list_labeled_files(directory):
        if file.label not in _LABELS_BY_DIRECTORY:
            raise SpromptsError(f"{directory / file.label} is not one of CORe50's objects, o1 to o50")
        files.append(LabeledFile(file.path, _LABELS_BY_DIRECTORY[file.label], file.id))
    return DomainFiles(directory.name, train=files, test=[])
