"""Runs a method that trains an independent session for each domain.

No session depends on a later one, so all are trained first. Each test image is then decoded once and
classified with the snapshot of every step, which costs one pass for each session that it is routed to.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from safetensors.torch import load

from sprompts.core.session import Session
from sprompts.data.loaded_image import LoadedImage
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.evaluation.evaluation_set import DomainSlice
from sprompts.evaluation.run_output import AblationOutput, RunOutput
from sprompts.evaluation.runners.context import RunContext
from sprompts.evaluation.runners.routing_ablations import RoutingAblations, require_predictions
from sprompts.evaluation.runners.session_trainer import SessionTrainer, TrainedSession
from sprompts.evaluation.two_pass_settings import resolve_two_pass_settings
from sprompts.inference.passes import run_passes
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.methods.two_pass.method import TwoPass


class SessionRunner:
    """Trains, tests and times the method of `context`, with an ablation for each of `routing_rules`.

    Each session, each tested domain and the timing is a separate stage in the workspace.
    """

    def __init__(self, context: RunContext, routing_rules: Sequence[str]) -> None:
        self._context = context
        self._evaluation_set = context.evaluation_set
        self._routing_rules = routing_rules
        self._trainer = SessionTrainer(context.spec, context.workspace.feature_database)
        self._model = self._trainer.model
        self._feature_cache = self._trainer.feature_cache
        self._configuration_key = context.fingerprint_configuration(self._feature_cache.backbone_fingerprint)

    def run(self) -> RunOutput:
        context = self._context
        trained_sessions = self._train_sessions()
        sessions = [trained.session for trained in trained_sessions]
        # Activated first, so that the snapshots of all steps share the active snapshot's tensors.
        self._model.activate_sessions(dict(enumerate(sessions)))
        step_snapshots = [
            self._model.build_snapshot(dict(enumerate(sessions[: step + 1]))) for step in range(len(sessions))
        ]
        ablations = RoutingAblations(self._model, self._evaluation_set, trained_sessions, self._routing_rules)
        test_key = [self._configuration_key, context.fingerprints.train_by_step, context.fingerprints.test]
        domain_stages = [
            context.workspace.load_or_compute(
                [*test_key, self._routing_rules, domain],
                partial(self._test_domain, domain, step_snapshots, ablations),
            )
            for domain in self._evaluation_set.domain_slices
        ]
        columns = {
            name: torch.cat([stage[name] for stage in domain_stages]).numpy() for name in domain_stages[0]
        }
        timing_stage = context.workspace.load_or_compute(test_key, self._measure_throughput)
        is_two_pass = isinstance(self._model.method, TwoPass)
        return RunOutput(
            backbone=self._model.identity.backbone,
            device=self._model.device_name,
            settings=resolve_two_pass_settings(context.spec) if is_two_pass else context.spec.settings,
            predictions=columns["predictions"].T,
            confidences=columns["confidences"],
            session_ids=columns["session_ids"],
            features=columns["features"],
            ablations={
                rule: AblationOutput(columns[f"{rule}.predictions"], columns.get(f"{rule}.session_ids"))
                for rule in self._routing_rules
            },
            images_per_second=float(timing_stage["images_per_second"]),
            learn_seconds=[trained.learn_seconds for trained in trained_sessions],
            parameter_counts=list(accumulate(map(_count_parameters, sessions))),
            byte_counts=list(accumulate(trained.byte_count for trained in trained_sessions)),
        )

    def _train_sessions(self) -> list[TrainedSession]:
        train_fingerprints = self._context.fingerprints.train_by_step
        # A session is reusable in any order of domains, unless it has the first domain's language prompt.
        first_domain_key = train_fingerprints[0] if self._context.spec.kind == "fixed-language" else None
        trained_sessions: list[TrainedSession] = []
        for step, train_fingerprint in enumerate(train_fingerprints):
            previous = trained_sessions[-1] if trained_sessions else None
            stage = self._context.workspace.load_or_compute(
                [self._configuration_key, first_domain_key, train_fingerprint],
                partial(self._train_step, step, previous),
            )
            trained_sessions.append(TrainedSession.from_tensors(stage))
        return trained_sessions

    def _train_step(self, step: int, previous: TrainedSession | None) -> TensorDict:
        domain = self._evaluation_set.learned_domains[step]
        progress = partial(self._context.progress, f"learning {domain.name}")
        normal_class = self._context.spec.select_normal_class(self._evaluation_set.normal_class)
        return self._trainer.train_session(domain, previous, progress, normal_class).to_tensors()

    def _test_domain(
        self, domain: DomainSlice, step_snapshots: Sequence[RevisionSnapshot], ablations: RoutingAblations
    ) -> TensorDict:
        """Return the columns of `_test_batch` for all test images of `domain`."""
        files = self._evaluation_set.read_images(domain.rows)
        batches = []
        offset = 0
        for images in self._model.method.prefetch_batches(self._model.prepare_image, files):
            self._context.progress(f"testing {domain.name}", offset / len(domain.rows))
            rows = domain.rows[offset : offset + len(images)]
            with self._feature_cache.enable_memory_cache():
                batches.append(self._test_batch(images, rows, step_snapshots, ablations))
            offset += len(images)
        return {
            name: torch.from_numpy(np.concatenate([batch[name] for batch in batches])) for name in batches[0]
        }

    def _test_batch(
        self,
        images: Sequence[LoadedImage],
        rows: range,
        step_snapshots: Sequence[RevisionSnapshot],
        ablations: RoutingAblations,
    ) -> dict[str, np.ndarray]:
        """Return named arrays with a row per image. `features` has rows only for the embedded images."""
        predictions_by_step = [
            require_predictions(self._model.predict(images, snapshot=snapshot)) for snapshot in step_snapshots
        ]
        class_indices_by_step = [
            self._evaluation_set.get_class_indices(prediction.label for prediction in predictions)
            for predictions in predictions_by_step
        ]
        final_predictions = predictions_by_step[-1]
        snapshot = self._model.snapshot
        classified_images = sorted(run_passes(self._model.method, snapshot, images, [None] * len(images)))
        pooled_width = max(self._model.method.get_session_layout().head_widths)
        features = torch.stack([image.features[:pooled_width] for image in classified_images])
        columns = {
            "predictions": np.stack(class_indices_by_step, axis=1),  # [images, steps]
            "confidences": np.array([prediction.confidence for prediction in final_predictions]),
            "session_ids": np.array([prediction.session for prediction in final_predictions]),
            "features": features.cpu().numpy()[self._evaluation_set.embedding_mask[rows]],
        }
        for rule, output in ablations.predict_batch(images, rows).items():
            columns[f"{rule}.predictions"] = output.predictions
            if output.session_ids is not None:
                columns[f"{rule}.session_ids"] = output.session_ids
        return columns

    def _measure_throughput(self) -> TensorDict:
        self._context.progress("timing", 0)
        with self._feature_cache.disable_disk_cache():
            rate = self._context.estimate_throughput(self._model.predict, self._model.batch_size)
        return {"images_per_second": torch.tensor(rate)}


def _count_parameters(session: Session) -> int:
    return sum(tensor.numel() for tensor in load(session.tensors).values())
