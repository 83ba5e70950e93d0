"""`sprompts batches`: inspects and changes the buffered training batches."""

from typing import TYPE_CHECKING, Annotated

import typer

from sprompts.cli import output
from sprompts.cli.flags import REGISTRY_SETTINGS, FreshFlag, JsonFlag, YesFlag, add_settings_flags
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry

if TYPE_CHECKING:
    from sprompts.storage.batches.queries import BatchInfo

app = typer.Typer(help="List, complete, retry and discard buffered batches.")

BATCH_COLUMNS = (
    "id",
    "domain",
    "name",
    "status",
    "samples",
    "refused",
    "overflowed",
    "missing",
    "progress",
    "session",
    "reason",
)
"""The keys of `BatchInfo.to_json()` that a table of batches shows."""

BatchArgument = Annotated[
    str, typer.Argument(metavar="BATCH", help="A batch id, or a name or domain that matches only one batch.")
]
NormalOption = Annotated[
    str | None,
    typer.Option("--normal", metavar="CLASS", help="Replace the marker's normal class; '' removes it."),
]
IncludeFinishedFlag = Annotated[bool, typer.Option("--all", help="Include learned and discarded batches.")]


@app.command("list")
@add_settings_flags(*REGISTRY_SETTINGS)
def list_batches(
    settings: Settings, include_finished: IncludeFinishedFlag = False, as_json: JsonFlag = False
) -> None:
    """List the batches that contain images, and what each is waiting for."""
    from sprompts.storage.batches import queries

    with Registry(settings.get_registry_url()) as registry:
        batches = queries.list_batches(registry, include_finished=include_finished)
    records = [batch.to_json() for batch in batches]
    output.print_records(records, BATCH_COLUMNS, empty_message="No batch is waiting.", as_json=as_json)


@app.command("complete")
@add_settings_flags(*REGISTRY_SETTINGS)
def complete_batch(
    settings: Settings,
    selector: BatchArgument,
    fresh: FreshFlag = False,
    normal: NormalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Queue an open batch for training without waiting for its marker."""
    from sprompts.storage.batches import operations

    with Registry(settings.get_registry_url()) as registry:
        batch = operations.complete_batch(registry, selector, fresh=fresh, normal=normal)
    message = f"Completed {_describe_batch(batch)}; it is queued for training."
    output.print_result(batch.to_json(), message, as_json=as_json)


@app.command("retry")
@add_settings_flags(*REGISTRY_SETTINGS)
def retry_batch(
    settings: Settings, selector: BatchArgument, normal: NormalOption = None, as_json: JsonFlag = False
) -> None:
    """Queue a failed, rejected or held batch for training again."""
    from sprompts.storage.batches import operations

    with Registry(settings.get_registry_url()) as registry:
        batch = operations.retry_batch(registry, selector, normal=normal)
    message = f"Queued {_describe_batch(batch)} for training again."
    output.print_result(batch.to_json(), message, as_json=as_json)


@app.command("discard")
@add_settings_flags(*REGISTRY_SETTINGS)
def discard_batch(
    settings: Settings, selector: BatchArgument, assume_yes: YesFlag = False, as_json: JsonFlag = False
) -> None:
    """Erase a batch's images without training on them."""
    from sprompts.storage.batches import operations, queries

    with Registry(settings.get_registry_url()) as registry:
        batch = queries.get_batch(registry, selector)
        output.confirm_action(f"Permanently erase {_describe_batch(batch)}?", assume_yes=assume_yes)
        batch = operations.discard_batch(registry, batch.id)
    output.print_result(batch.to_json(), f"Discarded {_describe_batch(batch)}.", as_json=as_json)


def _describe_batch(batch: BatchInfo) -> str:
    return f"batch {batch.id} ({batch.domain}, {batch.sample_count:,} images)"
