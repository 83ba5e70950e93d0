"""Aggregates the runs of each method, over seeds and domains, into `MethodMetrics`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from sprompts.evaluation.evaluation_set import NO_INDEX, DomainSlice, EvaluationSet
from sprompts.evaluation.metrics.embedding import compute_embedding
from sprompts.evaluation.metrics.galleries import build_galleries
from sprompts.evaluation.metrics.intervals import (
    compute_accuracy_interval,
    compute_mean_by_seed,
    compute_paired_difference,
)
from sprompts.evaluation.metrics.scoring import PredictionScorer, compute_calibration_error, concatenate_rows
from sprompts.evaluation.results import (
    AblationMetrics,
    AccuracyGap,
    DomainMetrics,
    MethodMetrics,
    SessionMetrics,
)
from sprompts.evaluation.run_output import RunOutput


def compute_metrics(
    evaluation_set: EvaluationSet, outputs: Mapping[str, Sequence[RunOutput]], *, include_embeddings: bool
) -> list[MethodMetrics]:
    """Return the metrics of each method, with its gap to the most accurate one.

    `outputs` has one output per seed for each method name. `include_embeddings` enables t-SNE, which takes
    seconds per method.
    """
    if not outputs:
        return []
    aggregators = {name: _MethodAggregator(evaluation_set, runs) for name, runs in outputs.items()}
    results = {
        name: aggregator.compute_method_metrics(name, include_embedding=include_embeddings)
        for name, aggregator in aggregators.items()
    }
    best_method = max(results, key=lambda name: results[name].accuracy)
    best_correct = aggregators[best_method].correct_by_domain
    for name, aggregator in aggregators.items():
        if name != best_method:
            difference, interval = compute_paired_difference(best_correct, aggregator.correct_by_domain)
            results[name] = replace(results[name], gap_to_best=AccuracyGap(best_method, difference, interval))
    return list(results.values())


class _MethodAggregator:
    """Computes the metrics of one method from its `outputs`, one for each seed."""

    def __init__(self, evaluation_set: EvaluationSet, outputs: Sequence[RunOutput]) -> None:
        self._evaluation_set = evaluation_set
        self._outputs = outputs
        self._step_scorers = [
            PredictionScorer(evaluation_set, [output.predictions[step] for output in outputs])
            for step in range(len(evaluation_set.learned_domains))
        ]
        self._final_scorer = PredictionScorer(
            evaluation_set,
            predictions=[output.predictions[-1] for output in outputs],
            session_ids=[output.session_ids for output in outputs],
        )
        self.correct_by_domain = self._final_scorer.get_correct_by_domain(self._final_scorer.scored_domains)

    def compute_method_metrics(self, method_name: str, *, include_embedding: bool) -> MethodMetrics:
        """Return every metric except `gap_to_best`. The embedding and galleries use the first seed."""
        evaluation_set = self._evaluation_set
        domains = evaluation_set.domain_slices
        scorer = self._final_scorer
        first_output = self._outputs[0]
        domain_metrics = {domain: self._compute_domain_metrics(domain) for domain in domains}
        session_metrics = [self._compute_session_metrics(step) for step in range(len(self._step_scorers))]
        accuracies = [domain_metrics[domain].accuracy for domain in scorer.scored_domains]
        precisions = [domain_metrics[domain].precision for domain in scorer.scored_domains]
        accuracy_drops = [
            metrics.accuracy_when_learned - metrics.accuracy
            for metrics in domain_metrics.values()
            if metrics.accuracy_when_learned is not None
        ]
        scored_rows = concatenate_rows(scorer.scored_domains)
        pooled_correct = scorer.correct[:, scored_rows]
        calibration_errors = [
            compute_calibration_error(output.confidences[scored_rows], correct)
            for output, correct in zip(self._outputs, pooled_correct, strict=True)
        ]
        accuracy_matrix = [
            [step_scorer.compute_accuracy([domain]) for domain in domains]
            for step_scorer in self._step_scorers
        ]
        galleries = build_galleries(evaluation_set, first_output)
        return MethodMetrics(
            method=method_name,
            backbone=first_output.backbone,
            device=first_output.device,
            settings=first_output.settings,
            accuracy=fmean(accuracies),
            accuracy_interval=compute_accuracy_interval(self.correct_by_domain),
            accuracy_min=min(accuracies),
            accuracy_max=max(accuracies),
            accuracy_by_seed=compute_mean_by_seed(self.correct_by_domain).tolist(),
            precision=fmean(precisions),
            precision_min=min(precisions),
            precision_max=max(precisions),
            pooled_accuracy=float(pooled_correct.mean()),
            pooled_interval=compute_accuracy_interval([pooled_correct]),
            forgetting=fmean(accuracy_drops) if accuracy_drops else None,
            unseen_accuracy=scorer.compute_optional_accuracy(scorer.unseen_domains),
            routing_accuracy=scorer.compute_routing_accuracy(domains),
            calibration_error=fmean(calibration_errors),
            learn_seconds=sum(metrics.learn_seconds for metrics in session_metrics),
            images_per_second=fmean(output.images_per_second for output in self._outputs),
            gap_to_best=None,
            domains=list(domain_metrics.values()),
            sessions=session_metrics,
            accuracy_matrix=accuracy_matrix,
            routing_confusion=scorer.compute_routing_confusion(),
            ablations=[self._compute_ablation_metrics(rule) for rule in first_output.ablations],
            embedding=compute_embedding(evaluation_set, first_output.features) if include_embedding else [],
            misrouted_but_correct=galleries.misrouted_but_correct,
            routed_but_incorrect=galleries.routed_but_incorrect,
        )

    def _compute_domain_metrics(self, domain: DomainSlice) -> DomainMetrics:
        scorer = self._final_scorer
        is_unseen = domain.session_id == NO_INDEX
        accuracy_when_learned = None
        if not is_unseen:
            accuracy_when_learned = self._step_scorers[domain.session_id].compute_accuracy([domain])
        return DomainMetrics(
            domain=domain.name,
            unseen=is_unseen,
            test_image_count=len(domain.rows),
            accuracy=scorer.compute_accuracy([domain]),
            accuracy_interval=compute_accuracy_interval(scorer.get_correct_by_domain([domain])),
            precision=scorer.compute_precision(domain),
            accuracy_when_learned=accuracy_when_learned,
            routing_accuracy=scorer.compute_routing_accuracy([domain]),
        )

    def _compute_session_metrics(self, step: int) -> SessionMetrics:
        scorer = self._step_scorers[step]
        trained_domain = self._evaluation_set.learned_domains[step]
        seen_domains = [domain for domain in scorer.learned_domains if domain.session_id <= step]
        outputs = self._outputs
        return SessionMetrics(
            domain=trained_domain.name,
            train_image_count=len(trained_domain.train),
            learn_seconds=fmean(output.learn_seconds[step] for output in outputs),
            parameters_added=_compute_mean_increase([output.parameter_counts for output in outputs], step),
            bytes_added=_compute_mean_increase([output.byte_counts for output in outputs], step),
            seen_accuracy=scorer.compute_optional_accuracy(seen_domains),
            unseen_accuracy=scorer.compute_optional_accuracy(scorer.unseen_domains),
        )

    def _compute_ablation_metrics(self, rule: str) -> AblationMetrics:
        ablations = [output.ablations[rule] for output in self._outputs]
        scorer = PredictionScorer(
            self._evaluation_set,
            predictions=[ablation.predictions for ablation in ablations],
            session_ids=[ablation.session_ids for ablation in ablations],
        )
        return AblationMetrics(
            name=rule,
            accuracy=scorer.compute_accuracy(scorer.scored_domains),
            accuracy_interval=compute_accuracy_interval(scorer.get_correct_by_domain(scorer.scored_domains)),
            routing_accuracy=scorer.compute_routing_accuracy(self._evaluation_set.domain_slices),
            unseen_accuracy=scorer.compute_optional_accuracy(scorer.unseen_domains),
        )


def _compute_mean_increase(totals_by_seed: Sequence[Sequence[int]], step: int) -> int:
    """Return the increase of a running total at `step`, averaged over seeds."""
    return round(fmean(np.diff([0, *totals])[step] for totals in totals_by_seed))
