"""Adds the group of a sample, and the normal class of a marker and of a batch. Stops compressing images."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("samples", sa.Column("group_name", sa.Text(), nullable=True))
    for table_name in ("markers", "batches"):
        op.add_column(table_name, sa.Column("normal_class", sa.Text(), nullable=True))
    if op.get_bind().dialect.name == "postgresql":
        # Image files are compressed already, and trying again takes most of the time of an insert.
        op.execute("ALTER TABLE samples ALTER COLUMN image SET STORAGE EXTERNAL")
