"""Runs the migrations in the exclusive transaction that `sprompts.storage.migrate` has opened."""

from alembic import context

from sprompts.storage import schema

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=schema.metadata,
    version_table=schema.VERSION_TABLE,
    render_as_batch=True,
)
context.run_migrations()
