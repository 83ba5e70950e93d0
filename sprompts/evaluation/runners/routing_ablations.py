"""Classifies images with the same trained sessions under alternative routing rules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.core.prediction import Prediction
from sprompts.data.loaded_image import LoadedImage
from sprompts.errors import SpromptsError
from sprompts.evaluation.evaluation_set import NO_INDEX, EvaluationSet
from sprompts.evaluation.run_output import AblationOutput
from sprompts.evaluation.runners.session_trainer import TrainedSession
from sprompts.inference.passes import run_passes
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.model import Model
from sprompts.routing.clustering import CentroidSet, fit_centroids
from sprompts.routing.router import NOT_FORCED, Router, Routes

type SessionMixture = Mapping[int, float]
"""The weight of each session's logits for one image. The first key is the session that it is routed to."""


class KnnVoteRouter(Router):
    """Routes to the session with the most of the `neighbor_count` nearest centroids.

    A tie goes to the session with the nearer centroid.
    """

    def __init__(
        self, centroid_sets: Sequence[CentroidSet], device: torch.device, neighbor_count: int
    ) -> None:
        super().__init__(centroid_sets, device)
        centroid_count = sum(len(centroid_set.centroids) for centroid_set in centroid_sets)
        self._neighbor_count = min(neighbor_count, centroid_count)

    def find_routes(self, features: Tensor, forced_indices: Tensor) -> Routes:
        distances = self.compute_distances(features)
        nearest_first = distances.flatten(1).argsort(dim=1, stable=True)[:, : self._neighbor_count]
        voters = nearest_first // distances.shape[2]
        vote_counts = (voters[:, :, None] == voters[:, None]).sum(2)
        winners = voters.gather(1, vote_counts.argmax(1, keepdim=True))[:, 0]
        return super().find_routes(features, winners.where(forced_indices == NOT_FORCED, forced_indices))


class RoutingAblations:
    """Applies `rules` to the active sessions of `model`, whose ids are indices into `trained_sessions`."""

    def __init__(
        self,
        model: Model,
        evaluation_set: EvaluationSet,
        trained_sessions: Sequence[TrainedSession],
        rules: Sequence[str],
    ) -> None:
        self._model = model
        self._evaluation_set = evaluation_set
        self._rules = rules
        self._snapshots = {rule: self._build_snapshot(rule, trained_sessions) for rule in rules}
        generator = np.random.default_rng(model.options.seed)
        self._random_session_ids = generator.integers(len(trained_sessions), size=len(evaluation_set.files))
        self._class_indices = {
            session_id: evaluation_set.get_class_indices(session.classes)
            for session_id, session in model.sessions.items()
        }
        self._class_sets = {session_id: set(indices) for session_id, indices in self._class_indices.items()}

    def predict_batch(self, images: Sequence[LoadedImage], rows: range) -> dict[str, AblationOutput]:
        """Return the output of each rule for `images`, which are the `rows` of a single domain."""
        return {rule: self._apply_rule(rule, images, rows) for rule in self._rules}

    def _build_snapshot(self, rule: str, trained_sessions: Sequence[TrainedSession]) -> RevisionSnapshot:
        """Return the active snapshot, with other routers if `rule` is `centroids=K` or `neighbours=K`."""
        snapshot = self._model.snapshot
        device = self._model.device
        parameter, _, count = rule.partition("=")
        if not count:
            return snapshot
        routers: dict[int, Router] = {}
        for resolution in snapshot.routers:
            if parameter == "neighbours":
                centroid_sets = [
                    weights.routing_centroids[resolution] for weights in snapshot.weights.values()
                ]
                routers[resolution] = KnnVoteRouter(centroid_sets, device, neighbor_count=int(count))
            else:
                centroid_sets = [
                    fit_centroids(trained.routing_features[resolution], device, centroid_count=int(count))
                    for trained in trained_sessions
                ]
                routers[resolution] = Router(centroid_sets, device)
        return replace(snapshot, routers=routers)

    def _apply_rule(self, rule: str, images: Sequence[LoadedImage], rows: range) -> AblationOutput:
        if rule == "vote":
            logits = [self._predict_log_scores(images, session_id) for session_id in self._model.sessions]
            return AblationOutput(compute_majority_vote(torch.stack(logits)).numpy(), None)
        if rule in ("oracle", "random"):
            all_ids = self._evaluation_set.session_ids if rule == "oracle" else self._random_session_ids
            session_ids = all_ids[rows]
            if session_ids[0] == NO_INDEX:  # An unseen domain has no session for the oracle to select.
                return AblationOutput(predictions=session_ids, session_ids=session_ids)
            return self._predict_mixtures(images, [{session_id: 1.0} for session_id in session_ids.tolist()])
        classified_images = sorted(
            run_passes(self._model.method, self._snapshots[rule], images, [None] * len(images))
        )
        mixtures = [self._build_neighbor_mixture(image.routes) for image in classified_images]
        if rule != "mix":
            mixtures = [{next(iter(mixture)): 1.0} for mixture in mixtures]
        return self._predict_mixtures(images, mixtures)

    def _build_neighbor_mixture(self, routes: Routes) -> SessionMixture:
        """Add the neighbors that have the same classes, since only their logits can be summed."""
        session_ids = routes.session_indices.tolist()
        if self._evaluation_set.normal_class is not None:
            return {session_ids[0]: 1.0}  # An anomaly score is no logit.
        return {
            session_id: weight
            for session_id, weight in zip(session_ids, routes.weights.tolist(), strict=True)
            if weight > 0 and self._class_sets[session_id] == self._class_sets[session_ids[0]]
        }

    def _predict_mixtures(
        self, images: Sequence[LoadedImage], mixtures: Sequence[SessionMixture]
    ) -> AblationOutput:
        """Classify each image by the weighted sum of the logits of the sessions in its mixture."""
        logit_sums = torch.zeros(len(images), len(self._evaluation_set.classes))
        indices_by_call = defaultdict(list)
        for index, mixture in enumerate(mixtures):
            compute = self._compute_logits if len(mixture) > 1 else self._predict_log_scores
            for session_id in mixture:
                indices_by_call[compute, session_id].append(index)
        for (compute, session_id), indices in indices_by_call.items():
            weights = torch.tensor([mixtures[index][session_id] for index in indices])
            logits = compute([images[index] for index in indices], session_id)
            logit_sums[indices] += weights[:, None] * logits
        routed_session_ids = np.array([next(iter(mixture)) for mixture in mixtures])
        return AblationOutput(logit_sums.argmax(1).numpy(), routed_session_ids)

    def _predict_log_scores(self, images: Sequence[LoadedImage], session_id: int) -> Tensor:
        """Return the logarithms [images, all classes] of the top scores that one session serves.

        Unlike the logits of its head, they include `anomaly`.
        """
        scores = torch.zeros(len(images), len(self._evaluation_set.classes))
        domain = self._model.sessions[session_id].domain
        for index, prediction in enumerate(require_predictions(self._model.predict(images, domain))):
            labels, top_scores = zip(*prediction.top, strict=True)
            scores[index, self._evaluation_set.get_class_indices(labels)] = torch.tensor(top_scores)
        return scores.log()

    def _compute_logits(self, images: Sequence[LoadedImage], session_id: int) -> Tensor:
        """Return one session's logits [images, all classes], with -inf for the classes that it lacks."""
        snapshot = self._model.snapshot
        classified_images = sorted(
            run_passes(self._model.method, snapshot, images, [session_id] * len(images))
        )
        features = torch.stack([image.features for image in classified_images]).cpu()
        logits = torch.full((len(images), len(self._evaluation_set.classes)), -torch.inf)
        logits[:, self._class_indices[session_id]] = snapshot.weights[session_id].head(features)
        return logits


def require_predictions(results: Sequence[Prediction | SpromptsError]) -> list[Prediction]:
    """Return `results`, or raise the first of them that is an error."""
    predictions = []
    for result in results:
        if isinstance(result, SpromptsError):
            raise result
        predictions.append(result)
    return predictions


def compute_majority_vote(logits: Tensor) -> Tensor:
    """Return the class that most sessions predict for each image, from `logits` [sessions, images, classes].

    The mean probability breaks ties. It is halved so that it never outweighs a vote.

    >>> compute_majority_vote(torch.tensor([[[9.0, 0]], [[0, 0.1]], [[0, 0.1]]])).tolist()
    [1]
    """
    vote_counts = F.one_hot(logits.argmax(-1), logits.shape[-1]).sum(0)
    return (vote_counts + logits.softmax(-1).mean(0) / 2).argmax(-1)
