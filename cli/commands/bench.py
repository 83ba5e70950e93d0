"""`sprompts bench`: measures serving and training speed against the baselines."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sprompts.cli import output
from sprompts.cli.flags import MODEL_SETTINGS, TRAINING_SETTINGS, JsonFlag, add_settings_flags
from sprompts.cli.progress import show_progress
from sprompts.cli.signals import interrupt_on_sigterm
from sprompts.daemon.settings import Settings

if TYPE_CHECKING:
    from sprompts.daemon.demo.benchmark import BenchmarkResult

DatasetArgument = Annotated[
    Path | None,
    typer.Argument(metavar="[ROOT]", help="ROOT/<domain>/{train,test}/<class>/. Default: the demo's digits."),
]
RoundsOption = Annotated[int, typer.Option("--rounds", min=1, help="Timed rounds per implementation.")]
SecondsOption = Annotated[float, typer.Option("--seconds", min=0, help="Duration of a round.")]


@add_settings_flags(*MODEL_SETTINGS, *TRAINING_SETTINGS)
def run_benchmark(
    settings: Settings,
    dataset_root: DatasetArgument = None,
    round_count: RoundsOption = 5,
    round_seconds: SecondsOption = 3,
    as_json: JsonFlag = False,
) -> None:
    """Benchmark serving and training against the bare encoder, optimized runtimes and S-liPrompts."""
    from sprompts.daemon.demo import benchmark

    with interrupt_on_sigterm(), show_progress() as progress:
        result = benchmark.run_benchmark(
            settings, dataset_root, round_count=round_count, round_seconds=round_seconds, progress=progress
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        _print_benchmark(result, round_count)


def _print_benchmark(result: BenchmarkResult, round_count: int) -> None:
    output.print_line(
        f"{result.backbone} on {result.device}, {result.thread_count} threads; "
        f"medians of {round_count} rounds."
    )
    output.print_line()
    headings = ["", "images/s", "times the bare encoder", "our speedup through Kafka", "latency, ms"]
    rows = [
        (
            speed.name,
            speed.images_per_second,
            speed.relative_throughput,
            speed.kafka_speedup,
            speed.latency_ms,
        )
        for speed in result.serving
    ]
    output.print_table(headings, rows)
    output.print_line()
    for speed in result.serving:
        if speed.configuration:
            output.print_line(
                f"{speed.name}: {speed.configuration}; cosine similarity to fp32 {speed.similarity:.3f}."
            )
    for note in result.notes:
        output.print_line(note)
    training = result.training
    summary = f"Training on {training.image_count:,} images took {training.seconds:.1f} s"
    if training.s_liprompts_seconds is not None:
        summary += (
            f"; s-liprompts would take {training.s_liprompts_seconds:.1f} s, "
            f"{training.s_liprompts_seconds / training.seconds:.1f} times as long"
        )
    output.print_line(f"{summary}.")
