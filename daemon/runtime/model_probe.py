"""Distinguishes a model that fails on every input, as after a sticky CUDA error, from one invalid input."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from sprompts.core.prediction import Prediction
from sprompts.daemon.runtime.worker import ModelFailureError, format_error
from sprompts.errors import InvalidImageError, NoSessionError, SpromptsError

PROBE_IMAGE = b"P5 32 32 255\n" + bytes(range(256)) * 4
"""A valid PGM file, which every working model can classify."""


class ProbedModel(Protocol):
    """The part of `Model` that serves requests."""

    @property
    def is_ready(self) -> bool: ...

    def probe_backbone(self) -> None: ...

    def prepare_image(self, image: bytes, /) -> Any: ...

    def predict(
        self, images: Sequence[Any], domains: Sequence[str | None], /
    ) -> list[Prediction | SpromptsError]: ...


def call_with_probe[Result](model: ProbedModel, operation: Callable[[], Result]) -> Result:
    """Return `operation()`, which passes one input to `model`.

    Its exception is raised only if the input is the cause: it has failed twice, and the model has passed a
    probe after each failure. A transient fault may end between the first failure and its probe.

    Raises:
        ModelFailureError: The model failed a probe.
    """
    is_retry = False
    while True:
        try:
            return operation()
        except InvalidImageError, NoSessionError:
            raise
        except Exception:
            probe_model(model)
            if is_retry:
                raise
            is_retry = True


def probe_model(model: ProbedModel) -> None:
    """Raise `ModelFailureError` unless `model` classifies `PROBE_IMAGE` or, with no session, encodes it."""
    try:
        if model.is_ready:
            check_finite_predictions(model.predict([model.prepare_image(PROBE_IMAGE)], [None]))
        else:
            model.probe_backbone()
    except Exception as error:
        raise ModelFailureError(
            f"The model fails even on a valid probe image ({format_error(error)})."
        ) from error


def check_finite_predictions(results: Iterable[object]) -> None:
    """Raise `FloatingPointError` if the confidence of a `Prediction` among `results` is NaN or infinite."""
    for result in results:
        if isinstance(result, Prediction) and not math.isfinite(result.confidence):
            raise FloatingPointError(f"the confidence is {result.confidence}")
