"""Pure functions that decide whether an upload that has ended is held instead of trained."""

from collections.abc import Mapping
from typing import NamedTuple

OVERFLOW_REASON = (
    "some of its messages overflowed to the dead letters; free buffer space and run "
    "`sprompts dead-letters replay`, or run `sprompts batches complete` first to train it in parts"
)
_OVERRIDES = "`sprompts batches complete` trains it as it is, and `sprompts batches discard` erases it"


class EndedUpload(NamedTuple):
    """The counts of an upload. Each is of distinct samples."""

    valid_count: int
    refused_count: int
    missing_count: int = 0
    """By how many samples it falls short of its marker's count. Negative if it exceeds that count."""
    lost_class_counts: Mapping[str, int] = {}
    """For each label most of whose URIs could not be read, the number of those."""
    has_overflow: bool = False
    has_unverified_gap: bool = False
    """Training messages were lost while it was open, and it has no count."""
    has_late_fresh: bool = False
    """Its marker is `fresh`, but samples that it may cover, or later ones, were completed without it."""


def find_hold_reason(upload: EndedUpload) -> str | None:
    """Return why `upload` must not be trained yet, and the remedy; None if it can be trained."""
    received_count = upload.valid_count + upload.refused_count
    expected_count = received_count + upload.missing_count
    replay = "fix the cause that `sprompts dead-letters list` shows, and run `sprompts dead-letters replay`"
    if upload.has_overflow:
        return OVERFLOW_REASON
    if upload.has_late_fresh:
        cause = (
            "its marker is `fresh`, which would discard the samples of its domain that were completed "
            "separately; send the whole upload again under a `batch` name"
        )
    elif upload.missing_count > 0:
        cause = (
            f"{upload.missing_count} of {expected_count} samples are missing; send them, or the whole upload"
        )
    elif upload.missing_count < 0:
        cause = (
            f"it has {received_count} samples and its marker counts {expected_count}, so it may mix uploads; "
            "send each again under its own `batch` name"
        )
    elif upload.refused_count and upload.refused_count >= upload.valid_count:
        cause = f"{upload.refused_count} of its {received_count} samples were refused; {replay}"
    elif upload.lost_class_counts:
        label, count = max(upload.lost_class_counts.items(), key=lambda item: item[1])
        cause = f"most images of the class {label} ({count}) could not be read from their URIs; {replay}"
    elif upload.has_unverified_gap:
        cause = "training messages were lost while it was open; send it again with a `count`"
    else:
        return None
    return f"{cause}. Otherwise, {_OVERRIDES}"
