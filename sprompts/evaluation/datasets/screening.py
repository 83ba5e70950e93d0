"""Removes the files that cannot be decoded from a dataset, so that none of them aborts a long evaluation."""

from dataclasses import replace
from functools import partial

from sprompts.core.progress import ProgressCallback
from sprompts.data.labeled_files import DomainFiles
from sprompts.data.screening import filter_valid_files
from sprompts.evaluation.datasets.dataset import Dataset


def drop_invalid_images(dataset: Dataset, progress: ProgressCallback) -> Dataset:
    """Decode every file of `dataset`, and return the dataset without the invalid ones, with a note on them.

    Raises:
        InvalidImageError: Every file of one split of a domain is invalid.
    """
    screened_dataset = replace(
        dataset,
        learned=[_filter_domain(domain, progress) for domain in dataset.learned],
        unseen=[_filter_domain(domain, progress) for domain in dataset.unseen],
    )
    dropped_count = _count_files(dataset) - _count_files(screened_dataset)
    if not dropped_count:
        return dataset
    note = f"{dropped_count:,} file(s) are not usable images, and are left out."
    return replace(screened_dataset, notes=(*dataset.notes, note))


def _filter_domain(domain: DomainFiles, progress: ProgressCallback) -> DomainFiles:
    report_fraction = partial(progress, f"Checking {domain.name}")
    train_files = filter_valid_files(domain.train, report_fraction)
    test_files = filter_valid_files(domain.test, report_fraction)
    return DomainFiles(domain.name, train_files, test_files)


def _count_files(dataset: Dataset) -> int:
    return sum(len(domain.train) + len(domain.test) for domain in (*dataset.learned, *dataset.unseen))
