"""Predictions and accuracy on labeled files, for the other benchmark scripts."""

from collections.abc import Sequence
from statistics import fmean

from sprompts.core.prediction import Prediction
from sprompts.data.labeled_files import LabeledFile
from sprompts.evaluation.runners.routing_ablations import require_predictions
from sprompts.model import Model


def predict_files(
    model: Model, files: Sequence[LabeledFile], domains: Sequence[str | None] | None = None
) -> list[Prediction]:
    """Return a prediction for each of `files`. `domains`, if given, selects the session for each file."""
    return require_predictions(model.predict([file.path for file in files], domains))


def compute_accuracy(predictions: Sequence[Prediction], files: Sequence[LabeledFile]) -> float:
    """Return the fraction of `predictions` that have the label of the corresponding file."""
    return fmean(prediction.label == file.label for prediction, file in zip(predictions, files, strict=True))


def ignore_progress(stage: str, fraction: float) -> None:
    """A progress callback that does nothing."""
