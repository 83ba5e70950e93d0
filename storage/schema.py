"""The table definitions. Any change here needs a migration, whose id becomes `REVISION`.

SQL names are part of the stored format. Where a column has a `key`, Python code uses that instead: in
`table.c`, in `values()` and as a row attribute. `Row._asdict()` returns the SQL names. Timestamps are Unix
seconds, except in columns whose key ends in `_ms`.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
    text,
)

REVISION = "0005"
# Differs from Alembic's default, which another application in the same database may use.
VERSION_TABLE = "sprompts_version"

# SQLite stores up to one page of each row in pages shared with other rows, and may leave stale copies there
# when it moves rows. Data after one page of padding goes to overflow pages, which `secure_delete` overwrites.
SQLITE_PAGE_PADDING = bytes(4096)

# SQLite autoincrements only columns of type INTEGER.
RowId = BigInteger().with_variant(Integer, "sqlite")


class EscapedText(TypeDecorator[str]):
    """Text stored with unprintable characters escaped: PostgreSQL rejects NUL, terminals interpret others."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and "".join(char if char.isprintable() else ascii(char)[1:-1] for char in value)


def _create_partial_unique_index(name: str, *columns: str, status: str) -> Index:
    """Create an index that makes `columns` unique among the rows with the given `status`."""
    condition = text(f"status = '{status}'")
    return Index(name, *columns, unique=True, sqlite_where=condition, postgresql_where=condition)


metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

# A single row.
registry = Table(
    "registry",
    metadata,
    Column("uuid", Text, primary_key=True),
    Column("identity", JSON(none_as_null=True)),  # The identity of the model that trains the sessions.
    Column("rollback_depth", Integer),  # The latest value of that setting; NULL if it was never set.
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("domain", Text, nullable=False),
    Column("domain_key", Text, nullable=False),  # `domain`, normalized for comparison.
    Column("status", Text, nullable=False),  # active, replaced, rolled_back, rejected, held, deleted
    Column("parent", ForeignKey("sessions.id"), key="parent_id"),
    # The revision that last activated the session. Reactivation by a rollback does not update it.
    Column("activated", Integer, key="activated_revision"),
    Column("created", Double, key="created_at", nullable=False),
    Column("samples", Integer, key="sample_count", nullable=False),
    Column("reason", EscapedText),
    Column("classes", JSON, nullable=False),
    Column("details", JSON, nullable=False),
    _create_partial_unique_index("one_session_in_service", "domain_key", status="active"),
    sqlite_autoincrement=True,
)

# Separate from `sessions`, because SQLite rewrites the whole row when its status changes.
tensors = Table(
    "tensors",
    metadata,
    Column("session", ForeignKey("sessions.id"), key="session_id", primary_key=True),
    Column("padding", LargeBinary, default=SQLITE_PAGE_PADDING),
    Column("serving", LargeBinary, nullable=False),  # `Session.tensors`
    Column("statistics", LargeBinary, nullable=False),  # `Session.statistics`
)

# The audit log. A row with a `revision` changed the set of active sessions.
history = Table(
    "history",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("time", Double, nullable=False),
    Column("action", Text, nullable=False),
    Column("session", ForeignKey("sessions.id"), key="session_id"),
    Column("actor", EscapedText, nullable=False),
    Column("reason", EscapedText),
    Column("revision", Integer, unique=True),
    Column("added", JSON, key="added_ids", nullable=False),
    Column("removed", JSON, key="removed_ids", nullable=False),
    Column("in_service", JSON, key="active_ids", nullable=False),
)

batches = Table(
    "batches",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("domain", Text, nullable=False),
    Column("domain_key", Text, nullable=False),
    # Empty for an unnamed batch. NULL would be exempt from the unique index.
    Column("name", Text, nullable=False),
    # open, incomplete (reported as open and held), complete, learning, learned, failed, rejected, held,
    # discarded
    Column("status", Text, nullable=False, index=True),
    Column("fresh", Boolean, nullable=False, default=False),  # Train without a parent session.
    Column("created", Double, key="created_at", nullable=False),
    Column("touched", Double, key="last_message_at", nullable=False),  # By the clock of ingest.
    # When its producer finished it. The batches of a domain are trained in this order.
    Column("ended", Double, key="ended_at"),
    Column("samples", Integer, key="sample_count", nullable=False, default=0),
    Column("refused", Integer, key="refused_count", nullable=False, default=0),
    Column("size", BigInteger, key="byte_count", nullable=False, default=0),
    # It was due for completion, but has too few samples or classes to train on.
    Column("too_small", Boolean, nullable=False, default=False),
    Column("reason", EscapedText),
    Column("attempts", Integer, key="attempt_count", nullable=False, default=0),
    Column("lease", Text, key="lease_id"),
    # On a complete batch, which has no lease, the earliest time at which it may be claimed.
    Column("lease_until", Double, key="lease_expires_at"),
    Column("progress", Double),
    Column("session", ForeignKey("sessions.id"), key="session_id"),
    Column("erased", Boolean, nullable=False, default=False),
    Column("unmarked", Boolean, key="completed_by_rule", nullable=False, server_default=false()),
    # Training messages were lost or skipped while it was open.
    Column("has_gap", Boolean, nullable=False, server_default=false()),
    Column("normal_class", Text),  # NULL keeps that of the parent session.
    _create_partial_unique_index("one_open_batch", "domain_key", "name", status="open"),
    Index("ix_batches_named", "domain_key", "name", "status"),
    Index("ix_batches_in_order", "domain_key", "id"),
    sqlite_autoincrement=True,
)

# A refused sample has a row with no label and no image, because it counts toward a marker's count.
# A repeated sample id adds a row, because a marker that is still unread may separate the two.
samples = Table(
    "samples",
    metadata,
    Column("id", RowId, primary_key=True),
    Column("batch", ForeignKey("batches.id"), key="batch_id", nullable=False),
    Column("key", Text, nullable=False, index=True),  # A hash of the domain, batch name and sample id.
    Column("sent", Double, key="sent_at", nullable=False),
    Column("partition", Integer, nullable=False),
    Column("label", Text),
    Column("label_key", Text),  # `label`, normalized for comparison.
    Column("size", Integer, key="byte_count", nullable=False),
    Column("padding", LargeBinary),  # SQLITE_PAGE_PADDING on SQLite, NULL on PostgreSQL.
    Column("image", LargeBinary),
    Column("group_name", Text, key="group"),
    Index("ix_samples_counts", "batch_id", "key", "label_key", "byte_count"),
)

# The markers of open batches.
markers = Table(
    "markers",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("batch", ForeignKey("batches.id"), key="batch_id", nullable=False, index=True),
    Column("sent", Double, key="sent_at", nullable=False),
    Column("expected", BigInteger, key="expected_count"),
    Column("fresh", Boolean, nullable=False),
    Column("topic_id", Text, nullable=False),
    # The end offset of each partition when the marker was read.
    Column("ends", JSON, key="end_offsets", nullable=False),
    Column("normal_class", Text),
)

# A single row.
buffer = Table(
    "buffer",
    metadata,
    Column("size", BigInteger, key="byte_count", nullable=False),  # The total of all images in `samples`.
    Column("paused", Double, key="paused_at"),  # When ingest last reported that it waits for buffer space.
)

# The dead letters of training messages that have been neither replayed nor expired.
dead_letters = Table(
    "letters",
    metadata,
    Column("id", Text, primary_key=True),
    # These three describe the original message, however many times it has been replayed.
    Column("partition", Integer, nullable=False),
    Column("offset", BigInteger, nullable=False),
    Column("sent", Double, key="sent_at", nullable=False),
    # If the message overflowed, the batch that waits for it. Not a foreign key: the limit on open batches may
    # have prevented that batch from opening.
    Column("domain_key", Text),
    Column("name", Text, key="batch_name"),  # Or a tab and the id of an incomplete batch.
    Index("ix_letters_batch", "domain_key", "batch_name", "sent_at"),
)

topic_offsets = Table(
    "positions",
    metadata,
    Column("topic", Text, primary_key=True),
    Column("partition", Integer, primary_key=True),
    Column("topic_id", Text, nullable=False),
    Column("next_offset", BigInteger),  # NULL until the partition is first read.
    # The latest interval throughout which ingest was caught up with this partition.
    Column("heard_since", Double, key="caught_up_since"),
    Column("heard_until", Double, key="caught_up_until"),
    Column("leader_epoch", Integer),  # Of the last record read; NULL if unknown.
    # The skipped offset ranges, and the progress of their replay.
    Column("replay", JSON(none_as_null=True), key="replay_state"),
)

# The outbox.
events = Table(
    "events",
    metadata,
    Column("id", RowId, primary_key=True),
    Column("time", Double, nullable=False),
    Column("published", Boolean, nullable=False, default=False, index=True),
    Column("body", JSON, nullable=False),
    sqlite_autoincrement=True,
)

# The latest report of each running daemon.
heartbeats = Table(
    "processes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("seen", Double, key="reported_at", nullable=False),
    Column("report", JSON, nullable=False),
)

# The remaining tables belong to the monitor. In them, session id 0 denotes zero-shot predictions, and the
# `_ms` columns hold Kafka record timestamps.

# A single row, which every writer of the monitor's tables locks first.
monitor_state = Table(
    "monitor",
    metadata,
    Column("answers", BigInteger, key="last_prediction_id", nullable=False),
    Column("feedback", BigInteger, key="last_feedback_id", nullable=False),
    # The part of the novelty detector's state that all sessions share.
    Column("novelty", JSON(none_as_null=True), key="novelty_state"),
)

predictions = Table(
    "answers",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    Column("key", BigInteger, nullable=False, unique=True),  # A hash of the request id.
    Column("stored", BigInteger, key="stored_at", nullable=False),
    Column("sent", BigInteger, key="sent_ms", nullable=False),
    Column("session", Integer, key="session_id", nullable=False),
    Column("label", Text, nullable=False),
    Column("distance", Double, nullable=False),
    Column("truth", Text, key="true_label"),
    Column("told", BigInteger, key="feedback_sent_ms"),
    # The timestamps and labels of the earlier feedback for the same request id, oldest first.
    Column("superseded", JSON(none_as_null=True), key="superseded_feedback"),
)

# Feedback whose prediction has not been read yet.
pending_feedback = Table(
    "feedback",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    Column("key", BigInteger, nullable=False, unique=True),
    Column("stored", BigInteger, key="stored_at", nullable=False),
    Column("sent", BigInteger, key="sent_ms", nullable=False),
    Column("label", Text, nullable=False),
    Column("superseded", JSON(none_as_null=True), key="superseded_feedback"),
)

# Each session's latest predictions that have feedback. They are kept after `predictions` is pruned.
labeled_predictions = Table(
    "verdicts",
    metadata,
    Column("answer", RowId, key="prediction_id", primary_key=True, autoincrement=False),
    Column("session", Integer, key="session_id", nullable=False),
    Column("sent", BigInteger, key="sent_ms", nullable=False),
    Column("label", Text, nullable=False),
    Column("truth", Text, key="true_label", nullable=False),
    Index("ix_verdicts_in_order", "session_id", "sent_ms", "prediction_id"),
)


def _create_count_columns() -> list[Column[int]]:
    """Create the counters that `session_metrics` and `traffic` have in common."""
    return [
        Column("answers", BigInteger, key="prediction_count", nullable=False),
        Column("novel", BigInteger, key="novel_count", nullable=False),
        Column("judged", BigInteger, key="labeled_count", nullable=False),
        Column("right", BigInteger, key="correct_count", nullable=False),
    ]


COUNT_COLUMNS = tuple(column.key for column in _create_count_columns())

session_metrics = Table(
    "figures",
    metadata,
    Column("session", Integer, key="session_id", primary_key=True, autoincrement=False),
    *_create_count_columns(),
    Column("updated", Double, key="updated_at", nullable=False),
    Column("novelty", JSON, key="novelty_state", nullable=False),
    # Since when the next three columns have been out of date with `labeled_predictions`.
    Column("stale", Double, key="stale_since"),
    Column("rolling", JSON(none_as_null=True), key="rolling_metrics"),
    Column("detail", JSON(none_as_null=True), key="class_metrics"),
    Column("drift", JSON(none_as_null=True), key="drift_state"),
)

# The counters of each session, in time buckets.
traffic = Table(
    "traffic",
    metadata,
    Column("step", Integer, key="bucket_seconds", primary_key=True),
    Column("start", BigInteger, key="bucket_start", primary_key=True),
    Column("session", Integer, key="session_id", primary_key=True),
    *_create_count_columns(),
)
