"""`sprompts dead-letters`: lists and replays the messages that the daemon could not process."""

from typing import Annotated

import typer

from sprompts.cli import output
from sprompts.cli.flags import KAFKA_SETTINGS, REGISTRY_SETTINGS, JsonFlag, add_settings_flags
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.protocol.dead_letter import DeadLetterKind

app = typer.Typer(help="List and replay messages that could not be processed.")

IdsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="Only the dead letters with these ids.")
]
TopicOption = Annotated[
    str | None, typer.Option("--topic", help="Only those from this topic: train, requests or feedback.")
]
KindOption = Annotated[DeadLetterKind | None, typer.Option("--kind", help="Only those of this kind.")]
ReasonFilterOption = Annotated[
    str | None, typer.Option("--reason", help="Only those whose reason contains this text.")
]
IncludeSettledFlag = Annotated[bool, typer.Option("--all", help="Include those that need no replay.")]


@app.command("list")
@add_settings_flags(*KAFKA_SETTINGS, *REGISTRY_SETTINGS)
def list_dead_letters(
    settings: Settings,
    ids: IdsArgument = None,
    topic: TopicOption = None,
    kind: KindOption = None,
    reason: ReasonFilterOption = None,
    include_settled: IncludeSettledFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """List the dead letters, one per message."""
    from sprompts.daemon.operations import dead_letters

    dead_letter_filter = dead_letters.DeadLetterFilter(topic, kind, reason, ids=set(ids or ()))
    summaries = dead_letters.list_dead_letters(settings, dead_letter_filter, include_settled=include_settled)
    records = [summary.to_json() for summary in summaries]
    columns = ("id", "time", "topic", "kind", *(["settled"] if include_settled else []), "reason")
    output.print_records(records, columns, empty_message="No matching dead letters.", as_json=as_json)


@app.command("replay")
@add_settings_flags(*KAFKA_SETTINGS, *REGISTRY_SETTINGS)
def replay_dead_letters(
    settings: Settings,
    ids: IdsArgument = None,
    topic: TopicOption = None,
    kind: KindOption = None,
    reason: ReasonFilterOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Publish the original messages again. A sample is stored once, however often it is replayed."""
    from sprompts.daemon.operations import dead_letters

    dead_letter_filter = dead_letters.DeadLetterFilter(topic, kind, reason, ids=set(ids or ()))
    results = dead_letters.replay_dead_letters(settings, dead_letter_filter)
    failures = [result for result in results if result.error]
    message = f"Replayed {len(results) - len(failures):,} message(s)."
    output.print_result([result.to_json() for result in results], message, as_json=as_json)
    if not failures:
        return
    if not as_json:
        rows = [(failure.dead_letter.id, failure.dead_letter.topic, failure.error) for failure in failures]
        output.print_table(("id", "topic", "error"), rows)
    raise SpromptsError(
        f"{len(failures):,} dead letter(s) could not be replayed. First error: {failures[0].error}"
    )
