"""Classifies one batch of decoded images, with the sessions of a snapshot or zero-shot."""

import math
from collections.abc import Callable, Sequence

from sprompts.core.prediction import Prediction
from sprompts.data.loaded_image import LoadedImage
from sprompts.errors import NoSessionError, SpromptsError
from sprompts.inference.encoder import TOP_CLASS_COUNT, Encoder
from sprompts.inference.graphs.pass_graphs import PassGraphs
from sprompts.inference.passes import BatchPasses
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.inference.zero_shot import ZeroShotClassifier

MIN_FOREIGN_SCORE = 0.01
"""A class that only other domains have is left out of `top` below this score."""
MAX_LOG_ANOMALY_SCORE = 50.0


def launch_batch(
    encoder: Encoder,
    snapshot: RevisionSnapshot,
    images: Sequence[LoadedImage | SpromptsError],
    domains: Sequence[str | None],
    zero_shot: ZeroShotClassifier,
    graphs: PassGraphs | None = None,
) -> Callable[[], list[Prediction | SpromptsError]]:
    """Start to classify `images`, and return a function that waits for a prediction or an error for each.

    Args:
        encoder: The method that trained the sessions.
        snapshot: The sessions to predict with.
        images: An error in this sequence is returned at the same index.
        domains: For each image, the domain whose session must classify it, or None to route it.
        zero_shot: Classifies the images if `snapshot` has no session.
        graphs: Without them, every pass runs eagerly.
    """
    checked_images: list[LoadedImage | SpromptsError] = []
    valid_images = []
    named_indices = []
    for image, domain in zip(images, domains, strict=True):
        session_index = None if domain is None else snapshot.find_session_index(domain)
        if domain is not None and session_index is None:
            image = NoSessionError(f"the domain {domain!r} has no active session")
        elif not snapshot.sessions and not zero_shot.classes:
            image = NoSessionError("no session is active yet, and no zero-shot classes are set")
        elif isinstance(image, LoadedImage):
            valid_images.append(image)
            named_indices.append(session_index)
        checked_images.append(image)

    passes = (
        BatchPasses(encoder, snapshot, valid_images, named_indices, graphs) if snapshot.sessions else None
    )

    def wait_for_results() -> list[Prediction | SpromptsError]:
        if passes:
            predictions = [_build_prediction(row, snapshot) for row in passes.wait_for_rows()]
        elif valid_images:
            predictions = _classify_zero_shot(encoder, snapshot, valid_images, zero_shot)
        else:
            predictions = []
        remaining = iter(predictions)
        return [next(remaining) if isinstance(image, LoadedImage) else image for image in checked_images]

    return wait_for_results


def _build_prediction(values: list[float], snapshot: RevisionSnapshot) -> Prediction:
    """Convert a row of `PassResult.output`."""
    session_index, distance, novelty_distance, log_anomaly_score, *ranking = values
    info = snapshot.infos[int(session_index)]
    labels = info.labels
    top: list[tuple[str, float]] = []
    for score, column in zip(ranking[:TOP_CLASS_COUNT], ranking[TOP_CLASS_COUNT:], strict=True):
        label = labels[int(column)] if column < len(labels) else None
        if label is not None and not (score < MIN_FOREIGN_SCORE and top and label in info.foreign_labels):
            top.append((label, score))
    # Scores that are not finite have no order, so all of the top columns may be padding.
    label, confidence = top[0] if top else ("", math.nan)
    novelty = (novelty_distance if info.has_novelty_centroids else distance) / info.novelty_radius
    return Prediction(
        label=label,
        confidence=confidence,
        top=tuple(top),
        domain=info.domain,
        session=info.session_id,
        revision=snapshot.revision,
        distance=distance,
        novel=novelty > 1,
        novelty=novelty,
        anomaly_score=math.exp(min(log_anomaly_score, MAX_LOG_ANOMALY_SCORE))
        if info.has_normal_class
        else None,
    )


def _classify_zero_shot(
    encoder: Encoder, snapshot: RevisionSnapshot, images: Sequence[LoadedImage], zero_shot: ZeroShotClassifier
) -> list[Prediction]:
    resolution = encoder.select_routing_resolution(images[0], snapshot)
    probabilities = zero_shot.compute_probabilities(encoder.pixel_loader.stack_pixels(images, resolution))
    top_scores, top_indices = probabilities.topk(min(TOP_CLASS_COUNT, probabilities.shape[1]))
    rankings = (
        tuple((zero_shot.classes[index], score) for index, score in zip(indices, scores, strict=True))
        for indices, scores in zip(top_indices.tolist(), top_scores.tolist(), strict=True)
    )
    return [
        Prediction(
            label=top[0][0],
            confidence=top[0][1],
            top=top,
            domain=None,
            session=None,
            revision=snapshot.revision,
            distance=None,
            novel=False,
            novelty=None,
        )
        for top in rankings
    ]
