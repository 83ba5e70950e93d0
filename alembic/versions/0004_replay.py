"""Adds leader epochs, replay state, the gap flag of a batch, the rollback depth and superseded feedback."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("positions", sa.Column("leader_epoch", sa.Integer(), nullable=True))
    op.add_column("positions", sa.Column("replay", sa.JSON(none_as_null=True), nullable=True))
    op.add_column("batches", sa.Column("has_gap", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("registry", sa.Column("rollback_depth", sa.Integer(), nullable=True))
    for table_name in ("answers", "feedback"):
        op.add_column(table_name, sa.Column("superseded", sa.JSON(none_as_null=True), nullable=True))
