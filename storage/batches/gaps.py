"""Adapts the open batches to training messages that were lost or skipped."""

from sqlalchemy import Connection, select, update

from sprompts.storage.schema import batches, markers


def flag_open_batches(db: Connection) -> None:
    """Flag every open batch. It is then held when it ends, unless its marker's count proves it whole."""
    db.execute(update(batches).where(batches.c.status == "open").values(has_gap=True))


def lower_end_offsets(db: Connection, topic_id: str, partition: int, end_offset: int) -> None:
    """Stop the markers from waiting beyond `end_offset`, at which `partition` was truncated."""
    for marker in db.execute(select(markers).where(markers.c.topic_id == topic_id)).all():
        end_offsets = [
            min(offset, end_offset) if index == partition else offset
            for index, offset in enumerate(marker.end_offsets)
        ]
        db.execute(update(markers).where(markers.c.id == marker.id).values(end_offsets=end_offsets))
