"""Adds the monitor's tables, and pads tensors for secure erasure."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

RowId = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _pad_tensors()
    op.create_table(
        "monitor",
        sa.Column("answers", sa.BigInteger(), nullable=False),
        sa.Column("feedback", sa.BigInteger(), nullable=False),
        sa.Column("novelty", sa.JSON(), nullable=True),
    )
    op.execute("INSERT INTO monitor (answers, feedback) VALUES (0, 0)")
    _create_join_table(
        "answers",
        sa.Column("session", sa.Integer(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("distance", sa.Double(), nullable=False),
        sa.Column("truth", sa.Text(), nullable=True),
        sa.Column("told", sa.BigInteger(), nullable=True),
    )
    _create_join_table("feedback", sa.Column("label", sa.Text(), nullable=False))
    op.create_table(
        "verdicts",
        sa.Column("answer", RowId, nullable=False, autoincrement=False),
        sa.Column("session", sa.Integer(), nullable=False),
        sa.Column("sent", sa.BigInteger(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("truth", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("answer", name=op.f("pk_verdicts")),
    )
    op.create_index("ix_verdicts_in_order", "verdicts", ["session", "sent", "answer"])
    op.create_table(
        "figures",
        sa.Column("session", sa.Integer(), nullable=False, autoincrement=False),
        *_create_count_columns(),
        sa.Column("updated", sa.Double(), nullable=False),
        sa.Column("novelty", sa.JSON(), nullable=False),
        sa.Column("stale", sa.Double(), nullable=True),
        sa.Column("rolling", sa.JSON(), nullable=True),
        sa.Column("detail", sa.JSON(), nullable=True),
        sa.Column("drift", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("session", name=op.f("pk_figures")),
    )
    op.create_table(
        "traffic",
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("session", sa.Integer(), nullable=False),
        *_create_count_columns(),
        sa.PrimaryKeyConstraint("step", "start", "session", name=op.f("pk_traffic")),
    )


def _pad_tensors() -> None:
    """Rebuild `tensors`, because ADD COLUMN appends and the padding must precede the tensor columns."""
    op.execute("CREATE TABLE unpadded_tensors AS SELECT * FROM tensors")
    op.drop_table("tensors")
    op.create_table(
        "tensors",
        sa.Column("session", sa.Integer(), nullable=False),
        sa.Column("padding", sa.LargeBinary(), nullable=True),
        sa.Column("serving", sa.LargeBinary(), nullable=False),
        sa.Column("statistics", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["session"], ["sessions.id"], name=op.f("fk_tensors_session")),
        sa.PrimaryKeyConstraint("session", name=op.f("pk_tensors")),
    )
    padding = "zeroblob(4096)" if op.get_bind().dialect.name == "sqlite" else "NULL"
    op.execute(f"INSERT INTO tensors SELECT session, {padding}, serving, statistics FROM unpadded_tensors")
    op.drop_table("unpadded_tensors")


def _create_join_table(name: str, *columns: sa.Column) -> None:
    """Create one side of the join between predictions and feedback."""
    op.create_table(
        name,
        sa.Column("id", RowId, nullable=False, autoincrement=False),
        sa.Column("key", sa.BigInteger(), nullable=False),
        sa.Column("stored", sa.BigInteger(), nullable=False),
        sa.Column("sent", sa.BigInteger(), nullable=False),
        *columns,
        sa.PrimaryKeyConstraint("id", name=op.f(f"pk_{name}")),
        sa.UniqueConstraint("key", name=op.f(f"uq_{name}_key")),
    )


def _create_count_columns() -> list[sa.Column]:
    names = ("answers", "novel", "judged", "right")
    return [sa.Column(name, sa.BigInteger(), nullable=False) for name in names]
