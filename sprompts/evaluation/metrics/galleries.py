"""Samples the test images for which only one of routing and classification was correct."""

from typing import NamedTuple

import numpy as np

from sprompts.evaluation.evaluation_set import NO_INDEX, EvaluationSet
from sprompts.evaluation.results import Gallery, GalleryExample
from sprompts.evaluation.run_output import RunOutput

MAX_EXAMPLES = 12


class Galleries(NamedTuple):
    misrouted_but_correct: Gallery | None
    routed_but_incorrect: Gallery | None


def build_galleries(evaluation_set: EvaluationSet, output: RunOutput) -> Galleries:
    """Build both galleries. They are None if the method does not route or no learned domain is tested."""
    session_ids = output.session_ids
    has_session = evaluation_set.session_ids != NO_INDEX
    if session_ids is None or not has_session.any():
        return Galleries(None, None)
    predictions = output.predictions[-1]

    def build_gallery(mask: np.ndarray) -> Gallery:
        rows = np.flatnonzero(mask & has_session)
        sampled_rows = np.sort(np.random.default_rng(0).permutation(rows)[:MAX_EXAMPLES])
        examples = [
            GalleryExample(
                path=str(evaluation_set.files[row].path),
                domain=evaluation_set.get_domain_name(row),
                label=evaluation_set.get_label(row),
                predicted_label=evaluation_set.classes[predictions[row]],
                routed_domain=evaluation_set.learned_domains[session_ids[row]].name,
            )
            for row in sampled_rows.tolist()
        ]
        return Gallery(image_count=len(rows), examples=examples)

    is_routed_correctly = session_ids == evaluation_set.session_ids
    is_correct = evaluation_set.mark_correct(predictions)
    return Galleries(
        misrouted_but_correct=build_gallery(~is_routed_correctly & is_correct),
        routed_but_incorrect=build_gallery(is_routed_correctly & ~is_correct),
    )
