"""Brings a model on CUDA to the state of one that has served for a few minutes."""

from collections.abc import Sequence

from sprompts.evaluation.speed.timing import measure_rate
from sprompts.inference.graphs.pass_graphs import PASSES_BEFORE_CAPTURE
from sprompts.model import Model


def warm_up_fast_paths(model: Model, files: Sequence[bytes]) -> None:
    """Wait for the compiled blocks, and for the graphs of one image and of a full batch of `files`."""
    graphs = model.pass_graphs
    if graphs is None:
        return
    graphs.start_compiler()
    graphs.wait_until_idle()
    for image_count in (1, model.batch_size):
        for _ in range(PASSES_BEFORE_CAPTURE):
            measure_rate(model.predict, files, image_count)
    graphs.wait_until_idle()
