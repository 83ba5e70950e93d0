"""Loads a directory or manifest in any supported layout as a `Dataset`."""

import os
from collections.abc import Sequence
from pathlib import Path

from sprompts.core.names import get_name_key
from sprompts.data.directories import list_subdirectories, parse_split_name
from sprompts.data.labeled_files import DomainFiles, unify_label_spellings
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.dataset import Dataset
from sprompts.evaluation.datasets.domain_selection import format_truncated_list, select_domains
from sprompts.evaluation.datasets.layouts import cddb, class_directories, core50, csv_manifest, domainnet
from sprompts.evaluation.datasets.layouts.detected_layout import DetectedLayout
from sprompts.evaluation.datasets.presets import PRESETS
from sprompts.evaluation.datasets.splitting import (
    FindGroups,
    count_class_images,
    count_leaked_images,
    group_files,
    select_files,
    split_holdout,
)

_MAX_LISTED_CLASSES = 5


def load_dataset(
    root: Path,
    *,
    preset: str | None = None,
    order: Sequence[str] = (),
    unseen: Sequence[str] = (),
    validate: bool = False,
    normal: str | None = None,
    find_groups: FindGroups | None = None,
) -> Dataset:
    """Detect the layout of `root`, select its domains, and split them into training and test images.

    Args:
        root: A dataset directory or a CSV manifest.
        preset: A key of PRESETS, which supplies the defaults of `order` and `unseen`.
        order: The domains to train on, in training order.
        unseen: The domains that are only tested.
        validate: Test on a fifth of each domain's training images, and use none of its test images.
        normal: The normal class, which every learned domain must have.
        find_groups: Finds the related images that a generated split keeps together, besides identical copies
            and files with the same `group`.

    Raises:
        SpromptsError: `root` is unreadable or malformed, or the selection leaves nothing to train or test on.
    """
    if preset is not None and preset not in PRESETS:
        raise SpromptsError(f"there is no preset {preset!r}; choose from {', '.join(PRESETS)}")
    benchmark = PRESETS[preset] if preset else None
    try:
        layout = _detect_layout(root)
        selection = select_domains(
            layout.domain_loaders,
            order=order,
            unseen=unseen,
            preset=benchmark,
            default_unseen=layout.default_unseen,
        )
        selected_domains = [layout.domain_loaders[name]() for name in selection.learned]
        trainable_domains = [domain for domain in selected_domains if domain.train]
        test_only_domains = [domain for domain in selected_domains if not domain.train]
        if test_only_domains and (order or benchmark):
            raise SpromptsError(
                f"{test_only_domains[0].name!r} has only test images, so it cannot be learned"
            )
        if normal is not None:
            _check_normal_class(trainable_domains, normal)
        if layout.is_video:
            find_groups = None  # Each class of a domain is one video, so nothing could be held out.
        learned_domains, learned_notes = _split_learned_domains(
            trainable_domains, layout, find_groups, validate=validate
        )
        unseen_domains = [layout.domain_loaders[name]() for name in selection.unseen] + test_only_domains
        unseen_domains, unseen_notes = _split_unseen_domains(unseen_domains, find_groups, validate=validate)
    except OSError as error:
        raise SpromptsError(f"{error.filename or root} cannot be read: {error.strerror}") from error

    if not learned_domains:
        raise SpromptsError(f"{root} has no domain to learn: each is unseen or has only test images")
    if not any(domain.test for domain in (*learned_domains, *unseen_domains)):
        hint = (
            "name a domain with --unseen"
            if layout.is_video
            else "a class needs two unrelated images to be split; otherwise give a test split"
        )
        raise SpromptsError(f"{root} has no image to test on; {hint}")

    label_spellings: dict[str, str] = {}
    learned_domains = [_unify_domain_labels(domain, label_spellings) for domain in learned_domains]
    unseen_domains = [_unify_domain_labels(domain, label_spellings) for domain in unseen_domains]

    notes = [*layout.notes, *selection.notes, *learned_notes, *unseen_notes]
    if benchmark and benchmark.layout != layout.name:
        notes.append(
            f"This is not the published layout of {preset}, "
            "so its splits and labels may differ from the paper's."
        )
    if normal is not None:
        normal = label_spellings[get_name_key(normal)]
        notes.append(f"The normal class is {normal!r}: the prediction `anomaly` is correct for any other.")
    if untrained_note := _describe_untrained_classes(learned_domains, unseen_domains):
        notes.append(untrained_note)

    absolute_root = Path(os.path.abspath(root))
    name = preset or (absolute_root.name if root.is_dir() else absolute_root.stem)
    return Dataset(name, layout.name, learned_domains, unseen_domains, tuple(notes), normal)


def _detect_layout(root: Path) -> DetectedLayout:
    if not root.exists():
        raise SpromptsError(f"{root} does not exist")
    for layout_module in (csv_manifest, domainnet, core50, cddb):
        if layout := layout_module.detect_layout(root):
            return layout
    # A benchmark that was unpacked one level below `root` would otherwise be read as a single domain.
    for directory in list_subdirectories(root):
        if parse_split_name(directory.name):
            continue
        if nested_layout := domainnet.detect_layout(directory) or core50.detect_layout(directory):
            raise SpromptsError(
                f"{directory} contains {nested_layout.name}, not one domain; pass it instead of {root}"
            )
    return class_directories.detect_layout(root)


def _check_normal_class(domains: Sequence[DomainFiles], normal: str) -> None:
    for domain in domains:
        if get_name_key(normal) not in map(get_name_key, {file.label for file in domain.train}):
            raise SpromptsError(f"--normal is {normal!r}, which is no training class of {domain.name!r}")


def _split_learned_domains(
    domains: Sequence[DomainFiles], layout: DetectedLayout, find_groups: FindGroups | None, *, validate: bool
) -> tuple[list[DomainFiles], list[str]]:
    """Return `domains` with their final training and test images, and notes for the user."""
    split_domains = []
    generated_split_names = []
    notes = []
    for domain in domains:
        is_test_generated = not domain.test and not layout.is_video
        if is_test_generated:
            generated_split_names.append(domain.name)
        elif not (validate or layout.has_published_splits):
            notes += _describe_leakage(domain)
        # With both, the validation images come from what the generated test split leaves.
        if split_count := is_test_generated + validate:
            domain, split_notes = _generate_split(domain, find_groups, split_count)
            notes += split_notes
        split_domains.append(domain)

    if generated_split_names:
        notes.append(
            f"No test split was given for {', '.join(generated_split_names)}: "
            "a seeded fifth of each class is held out."
        )
    if validate:
        notes.append(
            "Validation: no test image is used; a seeded fifth of the training images replaces them."
        )
    if validate and layout.is_video:
        notes.append(
            "Validation frames come from the same videos as training frames, so scores are optimistic."
        )
    untested_names = [domain.name for domain in split_domains if not domain.test]
    if untested_names and not layout.is_video:
        notes.append(
            f"Too few images to hold any out, so learned and not tested: {', '.join(untested_names)}."
        )
    return split_domains, notes


def _generate_split(
    domain: DomainFiles, find_groups: FindGroups | None, split_count: int
) -> tuple[DomainFiles, list[str]]:
    """Split the training images `split_count` times. Return `domain` with the last holdout, and notes."""
    train_groups = all_groups = group_files(domain.train, find_groups)
    for _ in range(split_count):
        train_groups, holdout_groups = split_holdout(train_groups)
    train_files = select_files(domain.train, train_groups)
    notes = []
    if len(all_groups) < len(domain.train):
        notes.append(
            f"The {len(domain.train):,} images of {domain.name} form {len(all_groups):,} group(s) of related "
            "images, and no group is split."
        )
    tested_keys = count_class_images(holdout_groups).keys()
    untested_keys = {
        key for key, count in count_class_images(train_groups).items() if count > 1
    } - tested_keys
    labels = sorted({file.label for file in train_files})
    if untested_classes := [repr(label) for label in labels if get_name_key(label) in untested_keys]:
        class_list = format_truncated_list(untested_classes, _MAX_LISTED_CLASSES)
        notes.append(f"Too few groups in {domain.name} to hold any out, so not tested: {class_list}.")
    return DomainFiles(domain.name, train_files, select_files(domain.train, holdout_groups)), notes


def _describe_leakage(domain: DomainFiles) -> list[str]:
    """Return notes on the given test images that are related to training images."""
    train_groups = {file.group for file in domain.train} - {None}
    counts_by_relation = {
        "are copies of": count_leaked_images(domain),
        "share a `group` with": sum(file.group in train_groups for file in domain.test),
    }
    return [
        f"{count} of the {len(domain.test)} test images of {domain.name} {relation} its training images."
        for relation, count in counts_by_relation.items()
        if count
    ]


def _split_unseen_domains(
    domains: Sequence[DomainFiles], find_groups: FindGroups | None, *, validate: bool
) -> tuple[list[DomainFiles], list[str]]:
    """Return `domains` with only the images to test on, and notes for the user."""
    if not validate:
        return [DomainFiles(domain.name, [], domain.test or domain.train) for domain in domains], []
    split_domains = []
    omitted_names = []
    for domain in domains:
        # Unless an unseen domain has both splits, all its images are test images, which validation excludes.
        _, validation_groups = split_holdout(group_files(domain.train if domain.test else [], find_groups))
        if validation_files := select_files(domain.train, validation_groups):
            split_domains.append(DomainFiles(domain.name, [], validation_files))
        else:
            omitted_names.append(domain.name)
    notes = []
    if omitted_names:
        notes.append(
            f"Omitted from validation, since they have too few non-test images: {', '.join(omitted_names)}."
        )
    return split_domains, notes


def _unify_domain_labels(domain: DomainFiles, label_spellings: dict[str, str]) -> DomainFiles:
    """Return `domain` with each label in its first spelling. New labels are added to `label_spellings`."""
    train_files = unify_label_spellings(domain.train, label_spellings)
    test_files = unify_label_spellings(domain.test, label_spellings)
    return DomainFiles(domain.name, train_files, test_files)


def _describe_untrained_classes(
    learned_domains: Sequence[DomainFiles], unseen_domains: Sequence[DomainFiles]
) -> str | None:
    """Return a note on the test images whose class has no training image, or None if there are none."""
    trained_labels = {file.label for domain in learned_domains for file in domain.train}
    test_labels = (file.label for domain in (*learned_domains, *unseen_domains) for file in domain.test)
    untrained_labels = [label for label in test_labels if label not in trained_labels]
    if not untrained_labels:
        return None
    quoted_classes = [repr(label) for label in sorted(set(untrained_labels))]
    class_list = format_truncated_list(quoted_classes, _MAX_LISTED_CLASSES)
    return (
        f"No domain has training images of {class_list}, the class of {len(untrained_labels)} test image(s)."
    )
