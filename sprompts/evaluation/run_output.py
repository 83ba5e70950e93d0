"""The raw output of a run (one method with one seed), which the runners produce and the metrics consume."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sprompts.evaluation.results import SettingValue


class AblationOutput(NamedTuple):
    """The predictions under one routing rule."""

    predictions: np.ndarray  # [images]; NO_INDEX where the rule does not apply
    session_ids: np.ndarray | None  # [images]; None if the rule selects no single session


@dataclass(frozen=True)
class RunOutput:
    """The predictions and costs of a run. Predictions are indices into `EvaluationSet.classes`."""

    backbone: str
    device: str
    settings: Mapping[str, SettingValue]
    predictions: np.ndarray  # [steps, images]
    confidences: np.ndarray  # [images], after the last step
    session_ids: np.ndarray | None  # [images], after the last step; None if the method does not route
    features: np.ndarray  # [embedded images, width], after the last step
    ablations: Mapping[str, AblationOutput]
    """By routing rule, after the last step."""
    images_per_second: float
    learn_seconds: Sequence[float]
    """The training time of each step."""
    parameter_counts: Sequence[int]
    """The total after each step, excluding the frozen backbone."""
    byte_counts: Sequence[int]
    """The total after each step, including the state that only later training reads."""
