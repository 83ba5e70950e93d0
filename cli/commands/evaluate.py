"""`sprompts evaluate`: compares training methods on a set of domains. It does not use the registry."""

import csv
import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sprompts.cli import output
from sprompts.cli.flags import MODEL_SETTINGS, TRAINING_SETTINGS, JsonFlag, add_settings_flags
from sprompts.cli.output import format_percent
from sprompts.cli.progress import show_progress
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.presets import PRESETS
from sprompts.evaluation.method_specs import (
    METHOD_KINDS,
    ROUTING_RULES,
    parse_method_specs,
    parse_routing_rules,
)

if TYPE_CHECKING:
    from sprompts.evaluation.cache.workspace import Workspace
    from sprompts.evaluation.results import Interval, MethodMetrics

logger = logging.getLogger(__name__)

DatasetArgument = Annotated[
    Path,
    typer.Argument(
        metavar="ROOT", help="ROOT/<domain>/{train,test}/<class>/, a CSV manifest, or a benchmark."
    ),
]
MethodOption = Annotated[
    list[str] | None,
    typer.Option(
        "--method",
        metavar="NAME[:KEY=VALUE,...]",
        help=(
            f"Method to evaluate; repeatable: {', '.join(METHOD_KINDS)}, or all. "
            "Settings follow a colon: dytox:exemplars=100."
        ),
    ),
]
ReportOption = Annotated[Path | None, typer.Option("--report", metavar="FILE.html", help="Write a report.")]
PresetOption = Annotated[
    str | None,
    typer.Option("--preset", metavar="|".join(PRESETS), help="The paper's domain order and hyperparameters."),
]
OrderOption = Annotated[
    list[str] | None, typer.Option("--order", metavar="A,B,...", help="The domains to train, in this order.")
]
UnseenOption = Annotated[
    list[str] | None, typer.Option("--unseen", metavar="DOMAIN", help="Test this domain without training it.")
]
SeedsOption = Annotated[
    int, typer.Option("--seeds", min=1, max=100, metavar="N", help="Train with N seeds and average.")
]
ValidateFlag = Annotated[
    bool, typer.Option("--validate", help="Score on held-out training images, to select settings.")
]
NormalOption = Annotated[
    str | None,
    typer.Option("--normal", metavar="CLASS", help="The normal class; `anomaly` is correct for any other."),
]
RoutingOption = Annotated[
    list[str] | None,
    typer.Option(
        "--routing",
        metavar="RULE",
        help=f"Also route the same sessions by {', '.join(ROUTING_RULES)}, or all.",
    ),
]
CentroidsOption = Annotated[
    list[int] | None,
    typer.Option("--centroids", min=1, max=100, metavar="K", help="Also route by K centroids per session."),
]
NeighborsOption = Annotated[
    list[int] | None,
    typer.Option("--neighbours", min=1, max=100, metavar="K", help="Also route by a vote of K centroids."),
]
KeepOption = Annotated[
    Path | None, typer.Option("--keep", metavar="DIR", help="Keep the cache in DIR for later runs to reuse.")
]


@add_settings_flags(*MODEL_SETTINGS, *TRAINING_SETTINGS)
def evaluate_methods(
    settings: Settings,
    dataset_root: DatasetArgument,
    method: MethodOption = None,  # Has the name of the setting, so that it replaces the setting's flag.
    report_path: ReportOption = None,
    preset: PresetOption = None,
    domain_order: OrderOption = None,
    unseen_domains: UnseenOption = None,
    seed_count: SeedsOption = 1,
    validate: ValidateFlag = False,
    normal: NormalOption = None,
    routing_names: RoutingOption = None,
    centroid_counts: CentroidsOption = None,
    neighbor_counts: NeighborsOption = None,
    cache_directory: KeepOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare methods: train the domains in sequence, and score on their test images."""
    from sprompts.evaluation.datasets.loader import load_dataset
    from sprompts.evaluation.datasets.screening import drop_invalid_images
    from sprompts.evaluation.group_finder import GroupFinder

    preset = preset and preset.strip().lower()
    specs = parse_method_specs(
        method or [settings.method], settings.build_options(), PRESETS.get(preset or "")
    )
    routing_rules = parse_routing_rules(
        specs, _split_names(routing_names), centroid_counts or (), neighbor_counts or ()
    )
    if report_path:
        _check_report_path(report_path)

    # The output is written inside the block, so that the cache is deleted only after it has succeeded.
    with ExitStack() as exit_stack:
        # Importing torch takes seconds, so it waits until the dataset's layout is known to be valid.
        @cache
        def open_workspace() -> Workspace:
            from sprompts.evaluation.cache.workspace import Workspace
            from sprompts.evaluation.comparison import check_backbones

            check_backbones(specs)  # Finding related images downloads a backbone and encodes every image.
            dataset_hash = hashlib.sha256(bytes(dataset_root.resolve())).hexdigest()[:12]
            directory = cache_directory or settings.ensure_private_home() / "evaluations" / dataset_hash
            return exit_stack.enter_context(Workspace(directory, keep=bool(cache_directory)))

        with show_progress() as progress:
            dataset = load_dataset(
                dataset_root,
                preset=preset,
                order=_split_names(domain_order),
                unseen=_split_names(unseen_domains),
                validate=validate,
                normal=normal,
                find_groups=GroupFinder(settings.build_options(), open_workspace, progress).find_groups,
            )
            dataset = drop_invalid_images(dataset, progress)
        for note in dataset.notes:
            logger.info("%s", note)

        from sprompts.evaluation.comparison import compare_methods
        from sprompts.evaluation.report.page import render_report

        with show_progress() as progress:
            comparison = compare_methods(
                dataset,
                specs,
                open_workspace(),
                routing_rules=routing_rules,
                seed_count=seed_count,
                include_embeddings=as_json or bool(report_path),
                progress=progress,
            )
        results = comparison.results
        if results and report_path:
            report_path.write_text(render_report(dataset, results), encoding="utf-8")
        if results and as_json:
            dataset_json = {"name": dataset.name, "layout": dataset.layout, "notes": dataset.notes}
            output.print_json([{**metrics.to_json(), "dataset": dataset_json} for metrics in results])
        elif results:
            _print_results(results)
        if comparison.failures:
            raise SpromptsError(_format_failures(comparison.failures))


def _check_report_path(path: Path) -> None:
    """Raise `SpromptsError` if no file can be written at `path`."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SpromptsError(
            f"The report cannot be written to {path}; specify a file in a writable directory."
        )


def _split_names(values: Sequence[str] | None) -> list[str]:
    """Split each value at commas, as a CSV row: a name that contains a comma needs double quotes."""
    return [
        name
        for value in values or ()
        for name in next(csv.reader([value], skipinitialspace=True))
        if name.strip()
    ]


def _format_failures(errors_by_method: Mapping[str, str]) -> str:
    """Group the methods by error, because one cause, such as an invalid device, can fail all of them."""
    methods_by_error = defaultdict(list)
    for method, error in errors_by_method.items():
        methods_by_error[error].append(method)
    return " ".join(f"{', '.join(methods)} failed: {error}" for error, methods in methods_by_error.items())


def _print_results(results: Sequence[MethodMetrics]) -> None:
    """Print a table of the methods, and a table of the routing ablations if there are any."""
    has_unseen = any(metrics.unseen_accuracy is not None for metrics in results)
    unseen_headings = ["unseen"] if has_unseen else []

    def format_unseen_cells(unseen_accuracy: float | None) -> list[str]:
        return [format_percent(unseen_accuracy)] if has_unseen else []

    method_headings = ["method", "accuracy", "95% interval", "pooled", "forgetting", "routing"]
    method_rows = [
        [
            metrics.method,
            format_percent(metrics.accuracy),
            _format_interval(metrics.accuracy_interval),
            format_percent(metrics.pooled_accuracy),
            format_percent(metrics.forgetting),
            format_percent(metrics.routing_accuracy),
            *format_unseen_cells(metrics.unseen_accuracy),
            f"{metrics.learn_seconds:.1f}",
            f"{metrics.images_per_second:.1f}",
        ]
        for metrics in results
    ]
    output.print_table([*method_headings, *unseen_headings, "training, s", "images/s"], method_rows)

    ablation_headings = ["method", "routed by", "accuracy", "95% interval", "routing"]
    ablation_rows = [
        [
            metrics.method,
            ablation.name,
            format_percent(ablation.accuracy),
            _format_interval(ablation.accuracy_interval),
            format_percent(ablation.routing_accuracy),
            *format_unseen_cells(ablation.unseen_accuracy),
        ]
        for metrics in results
        for ablation in metrics.ablations
    ]
    if ablation_rows:
        output.print_line()
        output.print_table([*ablation_headings, *unseen_headings], ablation_rows)


def _format_interval(interval: Interval) -> str:
    return " to ".join(f"{100 * bound:.1f}" for bound in interval)
