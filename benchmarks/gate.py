"""Sends good and bad batches through the gate, each to its own copy of one registry.

    python benchmarks/gate.py DATA/pacs --classes 4 --per-class 10

The dataset's first domain has the active session, and its second supplies the images of a new domain. Only
training images are used.
"""

import argparse
import random
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sprompts.core.options import Options
from sprompts.core.session import Sample
from sprompts.daemon.learn.training import learn_session
from sprompts.data.labeled_files import DomainFiles, FileSamples, list_domain_files
from sprompts.model import Model
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.queries import get_session

ACTIVE_DOMAIN = "old"
NEW_DOMAIN = "new"


class GateCase(NamedTuple):
    name: str
    should_pass: bool
    domain: str
    samples: Sequence[Sample]


def interleave_classes(domain: DomainFiles, classes: Sequence[str]) -> list[Sample]:
    """Return shuffled training samples that cycle through `classes`, so that every slice is balanced."""
    shuffled_files = random.Random(0).sample(list(domain.train), len(domain.train))
    files_by_class = [[file for file in shuffled_files if file.label == label] for label in classes]
    interleaved_files = [
        file for one_per_class in zip(*files_by_class, strict=False) for file in one_per_class
    ]
    return list(FileSamples(interleaved_files))


def relabel_samples(samples: Sequence[Sample], labels: Sequence[str]) -> list[Sample]:
    return [Sample(sample.image, label) for sample, label in zip(samples, labels, strict=True)]


def generate_cases(
    active_domain_samples: Sequence[Sample],
    new_domain_samples: Sequence[Sample],
    classes: Sequence[str],
    batch_size: int,
) -> Iterator[GateCase]:
    """Yield the test cases. The active session must not have been trained on `active_domain_samples`."""
    returning_batch = active_domain_samples[:batch_size]
    new_batch = new_domain_samples[:batch_size]
    label_swap = {classes[0]: classes[1], classes[1]: classes[0]}
    swapped_labels = [label_swap.get(sample.label, sample.label) for sample in returning_batch]
    swapped_batch = relabel_samples(returning_batch, swapped_labels)
    shuffled_labels = random.Random(0).sample([sample.label for sample in new_batch], len(new_batch))

    yield GateCase("a new domain", True, NEW_DOMAIN, new_batch)
    yield GateCase("a new domain, 5 per class", True, NEW_DOMAIN, new_batch[: 5 * len(classes)])
    yield GateCase("a near-duplicate domain", True, NEW_DOMAIN, returning_batch)
    yield GateCase("a returning domain", True, ACTIVE_DOMAIN, returning_batch)
    yield GateCase("20 late images", True, ACTIVE_DOMAIN, active_domain_samples[:20])
    yield GateCase("shuffled labels", False, NEW_DOMAIN, relabel_samples(new_batch, shuffled_labels))
    yield GateCase("two labels swapped", False, ACTIVE_DOMAIN, swapped_batch)
    yield GateCase("a mislabeled copy", False, NEW_DOMAIN, swapped_batch)
    pooled_samples = [*new_domain_samples, *active_domain_samples][:200]
    if len(pooled_samples) == 200:
        imbalanced_batch = relabel_samples(pooled_samples, ["defect"] * 2 + ["ok"] * 198)
        yield GateCase("1% of indistinguishable defects", False, NEW_DOMAIN, imbalanced_batch)


def run_case(registry: Registry, model: Model, case: GateCase) -> None:
    """Train on the case's samples, and print whether the gate's decision is the expected one."""
    start_time = time.perf_counter()
    session = get_session(registry, learn_session(registry, model, case.domain, case.samples))
    total_seconds = time.perf_counter() - start_time
    training_seconds = session.details["seconds"]
    is_correct = (session.status == "active") == case.should_pass
    print(
        f"{'correct' if is_correct else 'WRONG'}: {case.name}, {len(case.samples)} images, "
        f"{training_seconds:.2f} s to train and {total_seconds - training_seconds:.2f} s to gate and store: "
        f"{session.reason or 'passed'}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="A dataset with at least two domains.")
    parser.add_argument("--classes", type=int, help="The maximum number of classes to use.")
    parser.add_argument("--per-class", type=int, default=10, help="The images per class in a batch.")
    parser.add_argument("--method", default="one-pass")
    parser.add_argument("--backbone")
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()

    first_domain, second_domain, *_ = list_domain_files(arguments.root)
    classes = sorted({file.label for file in first_domain.train})[: arguments.classes]
    first_samples = interleave_classes(first_domain, classes)
    second_samples = interleave_classes(second_domain, classes)
    batch_size = arguments.per_class * len(classes)
    model = Model(Options(method=arguments.method, backbone=arguments.backbone, epochs=arguments.epochs))
    with tempfile.TemporaryDirectory() as directory:
        initial_database = f"{directory}/initial.db"
        with Registry(f"sqlite:///{initial_database}") as registry:
            learn_session(registry, model, ACTIVE_DOMAIN, first_samples[:batch_size])
        cases = generate_cases(first_samples[batch_size:], second_samples, classes, batch_size)
        for index, case in enumerate(cases):
            case_database = shutil.copy(initial_database, f"{directory}/{index}.db")
            with Registry(f"sqlite:///{case_database}") as registry:
                run_case(registry, model, case)


if __name__ == "__main__":
    main()
