"""`sprompts demo`: logs each step of the demo on stderr, then prints a table of accuracies."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sprompts.cli import output
from sprompts.cli.flags import MODEL_SETTINGS, TRAINING_SETTINGS, JsonFlag, add_settings_flags
from sprompts.cli.progress import show_progress
from sprompts.cli.signals import interrupt_on_sigterm
from sprompts.daemon.settings import Settings

if TYPE_CHECKING:
    from sprompts.daemon.demo.scenario import DemoStep

logger = logging.getLogger(__name__)

DatasetArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="[DATA]", help="DATA/<domain>/{train,test}/<class>/. Default: handwritten digits."
    ),
]


@add_settings_flags(*MODEL_SETTINGS, *TRAINING_SETTINGS)
def run_demo(settings: Settings, dataset_root: DatasetArgument = None, as_json: JsonFlag = False) -> None:
    """Train domains one at a time through a local Kafka, then roll back the last."""
    from sprompts.daemon.demo import scenario

    steps = []
    with (
        interrupt_on_sigterm(),
        show_progress() as progress,
        contextlib.closing(scenario.run_demo(settings, dataset_root, progress)) as step_generator,
    ):
        for step in step_generator:
            steps.append(step)
            accuracies = [f"{domain} {accuracy:.0%}" for domain, accuracy in step.accuracy_by_domain.items()]
            logger.info("Accuracy, %s: %s", step.name, ", ".join(accuracies))
    if as_json:
        output.print_json([step.to_json() for step in steps])
    else:
        _print_summary(steps)


def _print_summary(steps: Sequence[DemoStep]) -> None:
    output.print_line()
    output.print_line("Accuracy on test images that were sent through Kafka with no domain:")
    output.print_line()
    rows = ([step.name, *map(output.format_percent, step.accuracy_by_domain.values())] for step in steps)
    output.print_table(["", *steps[0].accuracy_by_domain], rows)
    if len(steps) > 2:
        # The last step rolls back the one before it, so it should reproduce the third from last.
        labels_before = steps[-3].predicted_labels
        labels_after = steps[-1].predicted_labels
        equal_count = sum(before == after for before, after in zip(labels_before, labels_after, strict=True))
        output.print_line()
        output.print_line(
            f"After the rollback, {equal_count:,} of {len(labels_after):,} predictions "
            "equal those from before that session."
        )
