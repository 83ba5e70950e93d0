"""`sprompts send` and `sprompts learn`: train a domain through Kafka, or directly on the registry."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sprompts.cli import output
from sprompts.cli.flags import (
    KAFKA_SETTINGS,
    MODEL_SETTINGS,
    REGISTRY_SETTINGS,
    TRAINING_SETTINGS,
    FreshFlag,
    JsonFlag,
    ReasonOption,
    UrisFlag,
    add_settings_flags,
)
from sprompts.cli.progress import show_progress
from sprompts.core.names import normalize_name
from sprompts.daemon.settings import Settings
from sprompts.errors import InvalidNameError, SpromptsError

SourceArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="DIR/<class>/<image>, or a CSV or JSONL manifest.")
]
DomainOption = Annotated[str, typer.Option("--domain", metavar="NAME", help="Domain of the images.")]
BatchOption = Annotated[
    str | None, typer.Option("--batch", metavar="NAME", help="Batch name. Default: a hash of the images.")
]
NormalOption = Annotated[
    str | None,
    typer.Option("--normal", metavar="CLASS", help="The normal class, which may be the only one."),
]
UriBaseOption = Annotated[
    str | None,
    typer.Option(
        "--uri-base", metavar="URI", help="Send URIs under this copy of DIR, such as s3://bucket/night."
    ),
]


@add_settings_flags(*KAFKA_SETTINGS)
def send_batch(
    settings: Settings,
    source: SourceArgument,
    domain: DomainOption,
    fresh: FreshFlag = False,
    normal: NormalOption = None,
    batch_name: BatchOption = None,
    use_uris: UrisFlag = False,
    uri_base: UriBaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Publish labeled images to Kafka as a training batch for the daemon."""
    from sprompts.daemon.client.files import send_files
    from sprompts.daemon.client.payloads import build_file_uri, build_mirror_uri
    from sprompts.data.labeled_files import list_labeled_files

    normal = _normalize_normal_class(normal)
    files = list_labeled_files(source)
    build_uri: Callable[[Path], str] | None = None
    if uri_base:
        source_directory = source if source.is_dir() else source.parent
        build_uri = partial(build_mirror_uri, source_directory=source_directory, base_uri=uri_base)
    elif use_uris:
        build_uri = build_file_uri
    with show_progress() as progress:
        sent = send_files(
            settings,
            files,
            domain,
            fresh=fresh,
            normal=normal,
            batch=batch_name,
            build_uri=build_uri,
            progress=progress,
        )
    message = f"Sent {sent.samples:,} images of {sent.domain} to {sent.topic}, as the batch {sent.batch}."
    output.print_result(sent.to_json(), message + _format_skipped_count(sent.skipped), as_json=as_json)


@add_settings_flags(*REGISTRY_SETTINGS, *MODEL_SETTINGS, *TRAINING_SETTINGS, "activation")
def train_offline(
    settings: Settings,
    source: SourceArgument,
    domain: DomainOption,
    fresh: FreshFlag = False,
    normal: NormalOption = None,
    reason: ReasonOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a session on labeled images and store it in the registry, without a broker."""
    from sprompts.daemon.learn.training import format_inactive_session
    from sprompts.daemon.operations.offline import train_from_files
    from sprompts.data.labeled_files import list_labeled_files
    from sprompts.storage.sessions.lineage import UNAPPROVED_STATUSES

    domain = normalize_name(domain)
    normal = _normalize_normal_class(normal)
    files = list_labeled_files(source)
    with show_progress() as progress:
        result = train_from_files(
            settings,
            files,
            domain,
            fresh=fresh,
            normal=normal,
            reason=reason,
            progress=partial(progress, "Training"),
        )
    session = result.session
    if session.status in UNAPPROVED_STATUSES:
        message = format_inactive_session(session.id, session.domain, session.status, session.reason)
    else:
        message = (
            f"Session {session.id} is active for {session.domain}: "
            f"{session.sample_count:,} images, {len(session.classes):,} classes."
        )
    is_rejected = session.status == "rejected"
    if as_json or not is_rejected:  # In text mode, the error line alone reports a rejection.
        output.print_result(
            result.to_json(), message + _format_skipped_count(result.skipped_count), as_json=as_json
        )
    if is_rejected:
        raise SpromptsError(message)


def _normalize_normal_class(normal: str | None) -> str | None:
    try:
        return None if normal is None else normalize_name(normal)
    except InvalidNameError as error:
        raise SpromptsError(f"--normal is invalid: {error}.") from None


def _format_skipped_count(skipped_count: int) -> str:
    return f" Skipped {skipped_count:,} invalid file(s)." if skipped_count else ""
