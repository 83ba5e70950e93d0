"""The result of classifying one image. This is the only definition of a prediction's fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from sprompts.core.json_schema import Bounds, Description

Fraction = Annotated[float, Bounds(0, 1)]

ANOMALY_LABEL = "anomaly"
"""The label of an outlier, in a session that has a normal class."""


@dataclass(frozen=True)
class PredictionFields:
    """The base of `Prediction` and of the client's `Answer`, which differ in the item type of `top`."""

    label: str
    confidence: Fraction
    top: Sequence[object]
    domain: str | None
    session: Annotated[
        int | None,
        Description(
            "The session's id. Null in a zero-shot prediction, like `domain`, `distance` and `novelty`."
        ),
    ]
    revision: int
    distance: Annotated[
        float | None, Description("The distance from the image to the session's nearest centroid.")
    ]
    novel: bool
    novelty: Annotated[
        float | None,
        Description("The relative distance from the session's training images. Above 1, `novel` is true."),
    ]
    anomaly_score: Annotated[
        float | None,
        Description(
            "Higher is more abnormal, and above 1 the label is not the normal class. "
            "Null if the session has no normal class."
        ),
    ] = None


@dataclass(frozen=True)
class Prediction(PredictionFields):
    """The prediction for one image, as `Model.predict` returns it."""

    top: tuple[tuple[str, float], ...]
    """The (label, score) pairs of the highest-scoring classes, best first."""
