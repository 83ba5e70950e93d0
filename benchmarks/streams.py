"""The studies of docs/benchmarks.md on realistic streams. Requests are routed, and no `group` is given.

    python benchmarks/streams.py DATA/wildlife routed probe few foreign

The studies are:

- `routed`: accuracy, calibration error, and each session's reported accuracy beside its test accuracy.
- `probe`: logistic regression on the frozen backbone's output at its own resolution, with the domain given.
- `few`: each domain in turn has five images of each class, alone and beside the other domains' sessions.
- `foreign`: each domain in turn lacks a class that another domain has.
- `rare`: every second class is reduced to a twentieth, in all domains.
- `anomaly`: training on the class `good` alone, and then on a few images of the other class.
- `meaningless`: 40 images, each as five jittered frames, under random labels.
"""

import io
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image, ImageEnhance
from safetensors.torch import load, save
from scoring import compute_accuracy, predict_files
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from sprompts.core.session import Sample, Session
from sprompts.core.tensor_keys import SHARED_PREFIX
from sprompts.data.labeled_files import DomainFiles, FileSamples, LabeledFile, list_domain_files
from sprompts.evaluation.metrics.scoring import compute_calibration_error
from sprompts.gate.checks import check_above_chance
from sprompts.model import Model

SEED_COUNT = 3
FEW_IMAGE_COUNT = 5
NORMAL_CLASS = "good"
DEFECT_COUNTS = (3, 10)
SCENE_COUNT = 40
FRAMES_PER_SCENE = 5


class StreamStudies:
    def __init__(self, model: Model, domains: Sequence[DomainFiles]) -> None:
        self.model = model
        self.domains = domains

    @cached_property
    def sessions(self) -> dict[int, Session]:
        """A session for each domain's whole training set, by the domain's index."""
        return {index: self.train_session(domain, domain.train) for index, domain in enumerate(self.domains)}

    def train_session(
        self,
        domain: DomainFiles,
        files: Sequence[LabeledFile],
        normal: str | None = None,
        parent: Session | None = None,
    ) -> Session:
        return self.model.train_session(domain.name, FileSamples(files), normal=normal, parent=parent)

    def measure_routed_accuracy(self) -> None:
        self.model.activate_sessions(self.sessions)
        confidences = []
        is_correct = []
        accuracies = []
        gaps = []
        for domain, session in zip(self.domains, self.sessions.values(), strict=True):
            predictions = predict_files(self.model, domain.test)
            confidences += [prediction.confidence for prediction in predictions]
            is_correct += [
                prediction.label == file.label
                for prediction, file in zip(predictions, domain.test, strict=True)
            ]
            accuracies.append(compute_accuracy(predictions, domain.test))
            validation = session.details.validation
            assert validation is not None
            assert validation.accuracy is not None
            gaps.append(abs(validation.accuracy - accuracies[-1]))
            named_predictions = predict_files(self.model, domain.test, [domain.name] * len(domain.test))
            named_accuracy = compute_accuracy(named_predictions, domain.test)
            serving = session.details.require_serving()
            print(
                f"{domain.name}: {accuracies[-1]:.1%}, named {named_accuracy:.1%}, "
                f"reported {validation.accuracy:.1%}, "
                f"own session {fmean(prediction.domain == domain.name for prediction in predictions):.1%}, "
                f"novel {fmean(prediction.novel for prediction in predictions):.1%}; "
                f"{serving.resolution} px, {serving.head.width} features, prompts {validation.prompts_tuned}",
                flush=True,
            )
        calibration_error = compute_calibration_error(np.array(confidences), np.array(is_correct))
        print(
            f"accuracy: mean {fmean(accuracies):.1%}, pooled {fmean(is_correct):.1%}; "
            f"calibration error {calibration_error:.1%}; reported against test {fmean(gaps):.1%}"
        )

    def measure_linear_probe(self) -> None:
        """The penalty is selected on folds that keep related images together, which favors the probe."""
        vit = self.model.backbone.vit
        resolution = vit.reference_grid_size * vit.patch_size
        loader = self.model.method.pixel_loader

        def encode_files(files: Sequence[LabeledFile]) -> np.ndarray:
            images = [loader.load_image(file.path.read_bytes(), [resolution]) for file in files]
            batches = loader.stack_pixels(images, resolution).split(8)
            return torch.cat([vit(batch) for batch in batches]).cpu().numpy()

        accuracies = []
        for domain in self.domains:
            features = encode_files(domain.train)
            labels = [file.label for file in domain.train]
            groups = self.model.find_groups(FileSamples(domain.train))
            folds = list(StratifiedGroupKFold(4).split(features, labels, groups))
            probe = LogisticRegressionCV(
                Cs=np.logspace(-3, 2, 6),
                l1_ratios=[0],
                cv=folds,
                scoring="accuracy",
                class_weight="balanced",
                max_iter=500,
            ).fit(features, labels)
            accuracies.append(probe.score(encode_files(domain.test), [file.label for file in domain.test]))
            print(f"{domain.name}: {accuracies[-1]:.1%}", flush=True)
        print(f"linear probe at {resolution} px: mean {fmean(accuracies):.1%}")

    def measure_few_images(self) -> None:
        """A session alone has no routing errors, so only the other two figures show sharing."""
        accuracies = defaultdict(list)
        for index, domain in enumerate(self.domains):
            for seed in range(SEED_COUNT):
                session = self.train_session(domain, sample_per_class(domain.train, FEW_IMAGE_COUNT, seed))
                sessions = self.sessions | {index: session}
                variants = {
                    "alone": {index: session},
                    "routed without sharing": {key: remove_sharing(value) for key, value in sessions.items()},
                    "routed": sessions,
                }
                for name, active_sessions in variants.items():
                    self.model.activate_sessions(active_sessions)
                    accuracies[name].append(
                        compute_accuracy(predict_files(self.model, domain.test), domain.test)
                    )
        print(", ".join(f"{name} {fmean(values):.1%}" for name, values in accuracies.items()))

    def measure_foreign_classes(self) -> None:
        """The cost is the fraction of the other images whose correct label the missing class displaces."""
        recalls = []
        costs = []
        for index, domain in enumerate(self.domains):
            other_labels = {
                file.label for other in self.domains if other is not domain for file in other.train
            }
            labels = sorted({file.label for file in domain.train} & other_labels)
            for label in random.Random(index).sample(labels, min(SEED_COUNT, len(labels))):
                session = self.train_session(domain, [file for file in domain.train if file.label != label])
                self.model.activate_sessions(self.sessions | {index: session})
                results = list(zip(predict_files(self.model, domain.test), domain.test, strict=True))
                recalls.append(
                    fmean(prediction.label == label for prediction, file in results if file.label == label)
                )
                is_displaced = [
                    prediction.label not in session.classes
                    and next((name for name, _ in prediction.top if name in session.classes), None)
                    == file.label
                    for prediction, file in results
                    if file.label != label
                ]
                costs.append(fmean(is_displaced))
        print(f"a class that only another domain has: recall {fmean(recalls):.1%}, cost {fmean(costs):.1%}")

    def measure_rare_classes(self) -> None:
        sessions = {}
        for index, domain in enumerate(self.domains):
            files = []
            for class_index, label in enumerate(sorted({file.label for file in domain.train})):
                class_files = [file for file in domain.train if file.label == label]
                files += class_files[: max(1, len(class_files) // 20)] if class_index % 2 else class_files
            sessions[index] = self.train_session(domain, files)
        self.model.activate_sessions(sessions)
        accuracies = [
            compute_accuracy(predict_files(self.model, domain.test), domain.test) for domain in self.domains
        ]
        print(f"every second class rare: mean {fmean(accuracies):.1%} of", accuracies)

    def measure_anomaly_detection(self) -> None:
        for domain in self.domains:
            normal_files = [file for file in domain.train if file.label == NORMAL_CLASS]
            defect_files = [file for file in domain.train if file.label != NORMAL_CLASS]
            parent = self.train_session(domain, normal_files, NORMAL_CLASS)
            self._print_anomaly_metrics(domain, "good images only", [parent])
            for count in DEFECT_COUNTS:
                batches = [random.Random(seed).sample(defect_files, count) for seed in range(SEED_COUNT)]
                children = [self.train_session(domain, files, parent=parent) for files in batches]
                self._print_anomaly_metrics(domain, f"then {count} defects", children)

    def measure_meaningless_labels(self) -> None:
        for seed, domain in enumerate(self.domains):
            generator = random.Random(seed)
            samples = [
                Sample(jitter_image(file.path, generator), "ab"[index % 2])
                for index, file in enumerate(generator.sample(list(domain.train), SCENE_COUNT))
                for _ in range(FRAMES_PER_SCENE)
            ]
            session = self.model.train_session(domain.name, samples)
            reason = check_above_chance(session.validation_rows or [], len(session.classes))
            print(f"{domain.name}: {reason or 'PASSED'}", flush=True)

    def _print_anomaly_metrics(
        self, domain: DomainFiles, description: str, sessions: Sequence[Session]
    ) -> None:
        is_defect = np.array([file.label != NORMAL_CLASS for file in domain.test])
        metrics = []
        for session in sessions:
            self.model.activate_sessions({0: session})
            predictions = predict_files(self.model, domain.test)
            is_flagged = np.array([prediction.label != NORMAL_CLASS for prediction in predictions])
            auroc = roc_auc_score(is_defect, [prediction.anomaly_score for prediction in predictions])
            metrics.append((auroc, is_flagged[is_defect].mean(), is_flagged[~is_defect].mean()))
        auroc, recall, false_alarm_rate = np.mean(metrics, axis=0)
        print(
            f"{domain.name}, {description}: AUROC {auroc:.3f}, recall {recall:.0%}, "
            f"false alarms {false_alarm_rate:.0%}",
            flush=True,
        )


def remove_sharing(session: Session) -> Session:
    tensors = {
        key: tensor for key, tensor in load(session.tensors).items() if not key.startswith(SHARED_PREFIX)
    }
    return replace(session, tensors=save(tensors))


def sample_per_class(files: Sequence[LabeledFile], count: int, seed: int) -> list[LabeledFile]:
    generator = random.Random(seed)
    labels = sorted({file.label for file in files})
    return [
        file
        for label in labels
        for file in generator.sample([file for file in files if file.label == label], count)
    ]


def jitter_image(path: Path, generator: random.Random) -> bytes:
    """Return the image at `path` shifted by up to 4%, with a brightness of 90 to 110%, at 168 px."""
    image = Image.open(path).convert("RGB")
    left, top = (generator.uniform(0, 0.04) * length for length in image.size)
    box = (left, top, left + 0.96 * image.width, top + 0.96 * image.height)
    frame = ImageEnhance.Brightness(image.resize((168, 168), box=box)).enhance(generator.uniform(0.9, 1.1))
    file = io.BytesIO()
    frame.save(file, "JPEG", quality=90)
    return file.getvalue()


STUDIES: dict[str, Callable[[StreamStudies], None]] = {
    "routed": StreamStudies.measure_routed_accuracy,
    "probe": StreamStudies.measure_linear_probe,
    "few": StreamStudies.measure_few_images,
    "foreign": StreamStudies.measure_foreign_classes,
    "rare": StreamStudies.measure_rare_classes,
    "anomaly": StreamStudies.measure_anomaly_detection,
    "meaningless": StreamStudies.measure_meaningless_labels,
}

if __name__ == "__main__":
    studies = StreamStudies(Model(), list_domain_files(Path(sys.argv[1])))
    for name in sys.argv[2:]:
        STUDIES[name](studies)
