"""Pure functions that decide where the first upload of an open batch ends. `completion` applies them.

An upload is a run of samples that a producer ends with one marker. The open unnamed batch of a domain holds
several uploads while ingest reads a backlog. `holds.rules` decides whether an ended upload is held.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from sprompts.storage.batches.markers import StoredMarker
from sprompts.storage.offsets import ReadProgress

MARKER_GRACE_SECONDS = 5
"""The idle time after which the messages that were in flight around a marker have arrived."""

MARKER_TIMEOUT_SECONDS = 60
"""How long a marker waits for samples to follow it, or for an idle moment while other uploads arrive."""

SETTLE_SECONDS = 30
"""The minimum idle time which shows that the samples after a marker do not begin another upload."""


class CompletionRules(NamedTuple):
    """The thresholds that complete an unnamed batch without a marker. Zero disables a rule."""

    idle_seconds: float = 0
    age_seconds: float = 0
    sample_count: int = 0


class SampleRow(NamedTuple):
    id: int
    key: str
    sent_at: float
    label_key: str | None
    """None if the sample was refused."""
    label: str | None
    """A refused sample has one only if its URI could not be read."""


class OpenBatch(NamedTuple):
    """The state of an open or held batch on which its completion depends."""

    is_named: bool
    received_count: int
    """The number of distinct samples, including refused ones."""
    created_at: float
    markers: Sequence[StoredMarker]
    """In the order sent. Only an unnamed batch can have several."""
    load_samples: Callable[[], Sequence[SampleRow]]
    """Returns the samples in the order sent. It is slow for a large batch."""
    is_held: bool = False
    refused_count: int = 0
    repeats_previous_marker: bool = False
    overflow_sent_at: float = math.inf
    """When the first of its messages that overflowed to the dead letters was sent."""


class CompletionDecision(NamedTuple):
    action: Literal["wait", "ignore_marker", "end"]
    reason: str | None = None
    """What the batch waits for, or why the upload has ended."""
    samples: Sequence[SampleRow] = ()
    """The upload that has ended."""
    end_at: float = math.inf
    """Overflow that was sent after this time belongs to a later upload."""


@dataclass
class BatchTimer:
    """Evaluates the timeouts of one batch. Time passes only while ingest is caught up."""

    progress: ReadProgress
    last_message_at: float
    deadline: float = math.inf
    """The earliest time at which a condition that was evaluated as false can become true."""

    def has_passed(self, timestamp: float) -> bool:
        if self.progress.caught_up and self.progress.caught_up.end >= timestamp:
            return True
        self.deadline = min(self.deadline, timestamp)
        return False

    def is_idle(self, seconds: float) -> bool:
        caught_up_since = self.progress.caught_up.start if self.progress.caught_up else 0
        return self.has_passed(max(caught_up_since, self.last_message_at) + seconds)

    def has_reached_end_offsets(self, marker: StoredMarker) -> bool:
        """Return whether ingest has read every message that was in the topic when it read `marker`."""
        # If the marker's topic was deleted, its remaining messages will never be read.
        is_reached = marker.topic_id != self.progress.topic_id or all(
            self.progress.next_offsets.get(partition, 0) >= end_offset
            for partition, end_offset in enumerate(marker.end_offsets)
        )
        self.deadline = self.deadline if is_reached else -math.inf
        return is_reached


def decide_completion(batch: OpenBatch, timer: BatchTimer, rules: CompletionRules) -> CompletionDecision:
    """Decide whether the first upload of `batch` has ended, and which samples it consists of."""
    if batch.markers and not timer.has_reached_end_offsets(batch.markers[0]):
        return CompletionDecision("wait", "reading the messages that came before its marker")
    if batch.is_held:
        return _decide_held(batch, timer)
    if not batch.markers:
        return _decide_by_rules(batch, timer, rules)
    marker = batch.markers[0]
    if batch.overflow_sent_at <= marker.sent_at:
        return _end_upload(batch.load_samples()) if batch.is_named else _end_at_marker(batch, marker)
    if marker.expected_count:
        return _decide_by_count(batch, marker.expected_count, timer, rules)
    return _decide_without_count(batch, timer)


def compute_settle_seconds(rules: CompletionRules, *sample_runs: Sequence[SampleRow]) -> float:
    """Return the idle time after which a producer with the pace of `sample_runs` has stopped sending."""
    gaps = [later.sent_at - earlier.sent_at for run in sample_runs for earlier, later in pairwise(run)]
    return min(max(SETTLE_SECONDS, 2 * max(gaps, default=0)), rules.idle_seconds or math.inf)


def count_distinct(samples: Sequence[SampleRow]) -> int:
    return len({sample.key for sample in samples})


def select_upload(samples: Sequence[SampleRow], end_at: float, count: int | None) -> list[SampleRow]:
    """Return the `samples` sent before `end_at`, and those sent exactly then as far as `count` allows."""
    upload = [sample for sample in samples if sample.sent_at < end_at]
    keys = {sample.key for sample in upload}
    # Timestamps have millisecond resolution, so the end of one upload may tie with the start of the next.
    tied_samples = [sample for sample in samples if sample.sent_at == end_at]
    is_last_upload = len(upload) + len(tied_samples) == len(samples)
    if count is None or (is_last_upload and count_distinct(samples) <= count):
        return upload + tied_samples
    for sample in tied_samples:
        if sample.key not in keys and len(keys) < count:
            keys.add(sample.key)
            upload.append(sample)
    return upload


def _decide_by_rules(batch: OpenBatch, timer: BatchTimer, rules: CompletionRules) -> CompletionDecision:
    if batch.is_named:
        return CompletionDecision("wait")
    if (
        rules.sample_count
        and batch.received_count >= rules.sample_count
        and batch.overflow_sent_at == math.inf
    ):
        return _end_upload(batch.load_samples(), f"it reached {rules.sample_count} samples")
    if rules.age_seconds and timer.has_passed(batch.created_at + rules.age_seconds):
        return _end_upload(batch.load_samples(), f"it reached an age of {rules.age_seconds:g} s")
    if not rules.idle_seconds:
        return CompletionDecision("wait", "waiting for its marker")
    if timer.is_idle(rules.idle_seconds):
        return _end_upload(batch.load_samples(), f"it received no message for {rules.idle_seconds:g} s")
    return CompletionDecision(
        "wait", f"waiting for its marker, or for {rules.idle_seconds:g} s without a message"
    )


def _decide_held(batch: OpenBatch, timer: BatchTimer) -> CompletionDecision:
    """Decide for a held batch, which has ended before and may since have received late messages."""
    samples = batch.load_samples()
    marker = batch.markers[0] if batch.markers else None
    if marker and not batch.is_named:
        decision = _end_at_marker(batch, marker)
        if len(batch.markers) > 1:
            return decision if decision.samples else CompletionDecision("ignore_marker")
        if count_distinct(decision.samples) == marker.expected_count:
            samples = decision.samples
    # A replay or a resend may be in progress.
    may_continue = batch.refused_count or (marker and samples and samples[-1].sent_at > marker.sent_at)
    if may_continue and not timer.is_idle(MARKER_GRACE_SECONDS):
        return CompletionDecision("wait")
    return _end_upload(samples, "its missing samples arrived")


def _decide_without_count(batch: OpenBatch, timer: BatchTimer) -> CompletionDecision:
    samples = batch.load_samples()
    marker = batch.markers[0]
    if batch.repeats_previous_marker and not (samples and samples[0].sent_at < marker.sent_at):
        if not samples or samples[-1].sent_at > marker.sent_at or len(batch.markers) > 1:
            return CompletionDecision("ignore_marker")
        # All samples have the marker's timestamp. They are its upload, unless more samples follow.
        if not timer.is_idle(MARKER_GRACE_SECONDS):
            return _wait_for_idle_time(MARKER_GRACE_SECONDS)
    trailing_seconds = samples[-1].sent_at - marker.sent_at if samples else 0
    if batch.is_named:
        return _end_upload(samples)
    if len(batch.markers) > 1 or not 0 < trailing_seconds <= MARKER_GRACE_SECONDS:
        return _end_at_marker(batch, marker)
    # The clock of the marker's sender may be slightly behind that of the samples' sender.
    if timer.is_idle(MARKER_GRACE_SECONDS):
        return _end_upload(samples)
    return _wait_for_idle_time(MARKER_GRACE_SECONDS)


def _decide_by_count(
    batch: OpenBatch, count: int, timer: BatchTimer, rules: CompletionRules
) -> CompletionDecision:
    marker, *later_markers = batch.markers
    wait = CompletionDecision("wait", f"waiting for the {count} samples that its marker counts")
    if batch.received_count < count:
        wait = CompletionDecision("wait", f"{count - batch.received_count} of {count} samples are missing")
        if not later_markers and not timer.is_idle(MARKER_GRACE_SECONDS):
            return wait
    at_marker = _end_at_marker(batch, marker)
    preceding_count = count_distinct(at_marker.samples)
    if preceding_count == count or (preceding_count > count and batch.is_named):
        return at_marker

    # The marker's count differs from the number of samples before it, so those after it may belong to it.
    samples = batch.load_samples()
    next_marker = later_markers[0] if later_markers else None
    end_at = next_marker.sent_at if next_marker else math.inf
    window = select_upload(samples, end_at, count)
    following_samples = window[len(at_marker.samples) :]
    # In an unnamed batch, an id that recurs after the marker may belong to the next upload.
    window_count = (
        count_distinct(window) if batch.is_named else preceding_count + count_distinct(following_samples)
    )
    is_leading = not samples or samples[0].sent_at >= marker.sent_at
    may_be_duplicate = is_leading and batch.repeats_previous_marker
    is_filled = window_count == count == count_distinct(window)
    if is_filled and next_marker:
        are_all_leading = batch.received_count == sum(stored.expected_count or 0 for stored in batch.markers)
        is_claimed_by_next = (
            may_be_duplicate and next_marker.expected_count in (None, count) and not are_all_leading
        )
        if not is_claimed_by_next and (is_leading or next_marker.expected_count == count):
            return _end_upload(window, end_at=end_at)
    elif not may_be_duplicate and (window_count >= count if batch.is_named else is_leading and is_filled):
        return _end_upload(window)
    elif is_filled:
        seconds: float = MARKER_GRACE_SECONDS
        if not batch.is_named:
            seconds = compute_settle_seconds(rules, at_marker.samples, following_samples)
        return _end_upload(window) if timer.is_idle(seconds) else _wait_for_idle_time(seconds)

    if is_leading and not next_marker and window_count < count:  # Its samples may still follow.
        if not timer.is_idle(max(MARKER_TIMEOUT_SECONDS, rules.idle_seconds if samples else 0)):
            return wait
        return (
            CompletionDecision("ignore_marker") if may_be_duplicate and not samples else _end_upload(samples)
        )
    if may_be_duplicate:
        return CompletionDecision("ignore_marker")
    if timer.is_idle(MARKER_GRACE_SECONDS) or timer.has_passed(marker.sent_at + MARKER_TIMEOUT_SECONDS):
        return _end_upload(samples) if batch.is_named else at_marker
    return wait


def _end_at_marker(batch: OpenBatch, marker: StoredMarker) -> CompletionDecision:
    upload = select_upload(batch.load_samples(), marker.sent_at, marker.expected_count)
    return _end_upload(upload, end_at=marker.sent_at)


def _end_upload(
    samples: Sequence[SampleRow], reason: str = "its marker arrived", *, end_at: float = math.inf
) -> CompletionDecision:
    return CompletionDecision("end", reason, samples, end_at)


def _wait_for_idle_time(seconds: float) -> CompletionDecision:
    return CompletionDecision(
        "wait", f"samples came after its marker, so it waits for {seconds:g} s without one"
    )
