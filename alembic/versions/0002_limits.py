"""Adds the buffer's byte count and the pending dead letters, and pads images for secure erasure."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "buffer",
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("paused", sa.Double(), nullable=True),
    )
    op.execute("INSERT INTO buffer (size) SELECT coalesce(sum(size), 0) FROM samples")
    op.create_table(
        "letters",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("partition", sa.Integer(), nullable=False),
        sa.Column("offset", sa.BigInteger(), nullable=False),
        sa.Column("sent", sa.Double(), nullable=False),
        sa.Column("domain_key", sa.Text(), nullable=True),
        sa.Column("name", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_letters")),
    )
    op.create_index("ix_letters_batch", "letters", ["domain_key", "name", "sent"])
    op.add_column("batches", sa.Column("unmarked", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_index("ix_batches_named", "batches", ["domain_key", "name", "status"])
    op.create_index("ix_batches_in_order", "batches", ["domain_key", "id"])
    op.create_index(op.f("ix_samples_key"), "samples", ["key"])
    # ADD COLUMN appends, but the padding must precede the image, so the existing column becomes the padding.
    op.execute("ALTER TABLE samples RENAME COLUMN image TO padding")
    op.add_column("samples", sa.Column("image", sa.LargeBinary(), nullable=True))
    padding = "zeroblob(4096)" if op.get_bind().dialect.name == "sqlite" else "NULL"
    op.execute(f"UPDATE samples SET image = padding, padding = {padding} WHERE padding IS NOT NULL")
