"""`sprompts ask` and `sprompts predict`: classify images through Kafka, or directly on the registry."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from sprompts.cli import output
from sprompts.cli.flags import (
    KAFKA_SETTINGS,
    MODEL_SETTINGS,
    REGISTRY_SETTINGS,
    JsonFlag,
    UrisFlag,
    add_settings_flags,
)
from sprompts.cli.progress import show_progress
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError

if TYPE_CHECKING:
    from sprompts.daemon.messages import Answer, Failure

_MIN_FILES_FOR_PROGRESS = 100

FilesArgument = Annotated[list[str], typer.Argument(metavar="FILE...", help="Image files.")]
DomainOption = Annotated[
    str | None, typer.Option("--domain", metavar="NAME", help="Skip routing and use this domain's session.")
]
TimeoutOption = Annotated[
    float, typer.Option("--timeout", min=0, metavar="SECONDS", help="Maximum wait for the next prediction.")
]


@add_settings_flags(*KAFKA_SETTINGS)
def predict_through_kafka(
    settings: Settings,
    files: FilesArgument,
    domain: DomainOption = None,
    timeout: TimeoutOption = 60,
    use_uris: UrisFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Request predictions for images from the daemon, through Kafka."""
    from sprompts.daemon.client.files import classify_files
    from sprompts.daemon.operations.wait_reason import get_wait_reason

    responses = classify_files(
        settings,
        files,
        domain=domain,
        timeout=timeout,
        use_uris=use_uris,
        get_wait_reason=partial(get_wait_reason, settings),
    )
    _print_responses(responses, file_count=len(files), as_json=as_json)


@add_settings_flags(*REGISTRY_SETTINGS, *MODEL_SETTINGS, "classes")
def predict_offline(
    settings: Settings, files: FilesArgument, domain: DomainOption = None, as_json: JsonFlag = False
) -> None:
    """Classify images with the active sessions, without a broker."""
    from sprompts.daemon.operations.offline import predict_files

    _print_responses(predict_files(settings, files, domain=domain), file_count=len(files), as_json=as_json)


def _print_responses(responses: Iterable[Answer | Failure], *, file_count: int, as_json: bool) -> None:
    """Print one line per response as it arrives. After the last, raise `SpromptsError` if any failed."""
    from sprompts.daemon.messages import Failure

    failures = []
    with show_progress() as progress:
        for response_count, response in enumerate(responses, 1):
            if isinstance(response, Failure):
                failures.append(response)
                description = f"error: {response.error}"
            else:
                description = _format_prediction(response)
            # The message model defines the published JSON, so the output equals the Kafka message.
            output.print_result(response.model_dump(), f"{response.id}: {description}", as_json=as_json)
            if file_count >= _MIN_FILES_FOR_PROGRESS:
                progress("Classifying", response_count / file_count)
    if failures:
        first_error = f"{failures[0].id}: {failures[0].error}"
        if file_count == 1:
            raise SpromptsError(first_error)
        raise SpromptsError(f"{len(failures):,} of {file_count:,} files failed, first {first_error}")


def _format_prediction(prediction: Answer) -> str:
    source = (
        "zero-shot" if prediction.session is None else f"{prediction.domain}, session {prediction.session}"
    )
    details = [output.format_percent(prediction.confidence), source]
    if prediction.anomaly_score is not None:
        details.append(f"anomaly score {prediction.anomaly_score:.2f}")
    if prediction.novel:
        details.append("novel")
    return f"{prediction.label} ({'; '.join(details)})"
