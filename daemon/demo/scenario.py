"""The demo: evaluate zero-shot, train the domains one at a time through Kafka, then roll back the last."""

from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from sprompts.core.names import get_name_key
from sprompts.core.progress import ProgressCallback
from sprompts.daemon.demo.environment import TemporaryEnvironment, create_temporary_environment
from sprompts.daemon.messages import Answer
from sprompts.daemon.serve import Daemon
from sprompts.daemon.settings import Settings
from sprompts.storage.sessions.revisions import roll_back_sessions

DEFAULT_BACKBONE = "ViT-B-32"


@dataclass(frozen=True)
class DemoStep:
    """The results on the test images of all domains after one step of the demo."""

    name: str
    revision: int
    accuracy_by_domain: dict[str, float]
    predicted_labels: list[str | None] = field(repr=False)
    """One per test image; None where the request failed."""

    def to_json(self) -> dict[str, Any]:
        return {"step": self.name, "revision": self.revision, "accuracy": self.accuracy_by_domain}


def run_demo(
    settings: Settings, dataset_root: Path | None, progress: ProgressCallback
) -> Generator[DemoStep]:
    """Run the demo in a temporary environment, and yield the results of each step as it finishes.

    `dataset_root` contains `<domain>/{train,test}/<class>/`; None selects the built-in digit domains.
    """
    with create_temporary_environment(settings, dataset_root, progress) as environment:
        daemon_settings = _build_daemon_settings(environment)
        domains = environment.domains
        progress(f"Starting the daemon with {daemon_settings.build_options().backbone_name}", 0)
        with Daemon(daemon_settings):
            if daemon_settings.classes:
                yield _evaluate_step(environment, "zero-shot", progress)
            for domain in domains:
                environment.train_domain(domain, progress)
                yield _evaluate_step(environment, f"learned {domain.name}", progress)
            # After the rollback, predictions need zero-shot classes or a remaining session.
            if daemon_settings.classes or len(domains) > 1:
                roll_back_sessions(environment.registry, reason="the demo")
                yield _evaluate_step(environment, f"rolled back {domains[-1].name}", progress)


def _build_daemon_settings(environment: TemporaryEnvironment) -> Settings:
    """Return the environment's settings with the dataset's classes and the demo's default backbone."""
    settings = environment.settings
    if settings.method == "s-iprompts":  # Its backbone has no text tower, which zero-shot prediction needs.
        return settings
    labels_by_key = {
        get_name_key(file.label): file.label for domain in environment.domains for file in domain.train
    }
    return settings.model_copy(
        update={"classes": tuple(labels_by_key.values()), "backbone": settings.backbone or DEFAULT_BACKBONE}
    )


def _evaluate_step(environment: TemporaryEnvironment, name: str, progress: ProgressCallback) -> DemoStep:
    """Classify every test image on the current revision, without specifying its domain."""
    test_files = [(domain.name, file) for domain in environment.domains for file in domain.test]
    paths = [file.path for _, file in test_files]
    revision = environment.wait_for_revision(paths)
    predicted_labels = []
    outcomes_by_domain = {domain.name: list[bool]() for domain in environment.domains}
    for (domain_name, file), response in zip(test_files, environment.classify_files(paths), strict=True):
        label = response.label if isinstance(response, Answer) else None
        predicted_labels.append(label)
        is_correct = label is not None and get_name_key(label) == get_name_key(file.label)
        outcomes_by_domain[domain_name].append(is_correct)
        progress(f"Classifying {len(paths):,} test images", len(predicted_labels) / len(paths))
    accuracy_by_domain = {domain: fmean(outcomes) for domain, outcomes in outcomes_by_domain.items()}
    return DemoStep(name, revision, accuracy_by_domain, predicted_labels)
