"""The text of status findings, for `sprompts status`, the status page and the log."""

from collections.abc import Sequence
from typing import assert_never

from sprompts.storage.status import findings
from sprompts.storage.status.recent import DataLoss

MAX_LISTED_NAMES = 3

NO_ACTIVE_SESSION_MESSAGE = (
    "No session is active and no class names are configured, so requests wait on their topic until "
    "a batch is learned or `classes` is set."
)
NO_PREDICTOR_MESSAGE = (
    "No daemon with the predict role is running on this registry; start one with `sprompts serve`."
)
INGEST_PAUSED_MESSAGE = (
    "Ingest is paused until complete batches are learned: the buffer has reached max_buffer_bytes."
)


def describe_finding(finding: findings.Finding) -> str:
    """Return the sentences that describe `finding` to an operator."""
    match finding:
        case findings.NoPredictor(has_sessions):
            return NO_PREDICTOR_MESSAGE + ("" if has_sessions else " No session is active yet, either.")
        case findings.NoActiveSession():
            return NO_ACTIVE_SESSION_MESSAGE
        case findings.AllPredictorsFailing():
            return "No predictor is able to serve requests."
        case findings.RequestsStalled():
            return "Requests are waiting, and none was processed in the last minute."
        case findings.AllRequestsFailed():
            return "Every request of the last minute ended in an error; see `sprompts dead-letters list`."
        case findings.DaemonFailure(message):
            return message
        case findings.IngestPaused(has_learner):
            return INGEST_PAUSED_MESSAGE + (
                "" if has_learner else " No daemon with the learn role is running."
            )
        case findings.BufferOverflow(message_count):
            return (
                f"{message_count:,} training message(s) did not fit in the buffer and are dead letters; "
                "complete or discard batches, or raise the limit, "
                "and then run `sprompts dead-letters replay`."
            )
        case findings.BufferProblems(problems):
            return " ".join(map(describe_finding, problems))
        case findings.HighErrorRate(fraction):
            return f"{fraction:.0%} of recent requests ended in an error; see `sprompts dead-letters list`."
        case findings.TopicLagging(topic, lag):
            pending = format_count(lag.message_count, "pending message")
            return f"The lag on {topic} is {lag.wait_seconds:,.0f} s, with {pending}."
        case DataLoss(topic, reason):
            return f"Messages were lost in the last day: {topic}: {reason}"
        case findings.SessionsHeld(sessions):
            names = format_names([f"{session.id} ({session.domain})" for session in sessions])
            return f"Held until `sprompts sessions approve`: session {names}."
        case findings.BatchesBlocked(status, batches):
            names = format_names([f"{batch.id} ({batch.domain})" for batch in batches])
            return f"{status.capitalize()}, and kept until retried or discarded: batch {names}."
        case findings.BatchesIncomplete(batches):
            names = format_names([f"{batch.id} ({batch.domain})" for batch in batches])
            return f"Held as possibly incomplete: batch {names}; `sprompts batches list` gives the remedy."
        case findings.NoLearner():
            return "A batch is complete, but no daemon has the learn role."
        case _:
            assert_never(finding)


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`.

    >>> format_count(1, "session"), format_count(1200, "session")
    ('1 session', '1,200 sessions')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str]) -> str:
    """List the first MAX_LISTED_NAMES names, and count the others.

    >>> format_names(["a", "b", "c", "d", "e"])
    'a, b, c and 2 more'
    """
    listed_names = ", ".join(names[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count:,} more" if omitted_count > 0 else listed_names
