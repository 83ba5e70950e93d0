"""Creates holdout splits that keep related images together, and detects leakage in given ones."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import xor
from typing import NamedTuple

from sprompts.core.names import get_name_key
from sprompts.data.labeled_files import DomainFiles, LabeledFile, read_image_file
from sprompts.errors import SpromptsError

_HASH_SEED = b"sprompts split 1"
"""Changing it changes every generated split, so that results can no longer be compared with earlier ones."""
_HOLDOUT_DIVISOR = 5

type FindGroups = Callable[[Sequence[LabeledFile]], Sequence[int]]
"""Returns a number for each file, which is equal for files whose images are related."""


class ImageGroup(NamedTuple):
    """Related files, which stay in one split."""

    files: list[LabeledFile]
    class_counts: Counter[str]
    """The number of distinct images by the name key of their class."""


def group_files(files: Sequence[LabeledFile], find_groups: FindGroups | None = None) -> list[ImageGroup]:
    """Join the files that have the same `group`, the same bytes, or the same number from `find_groups`.

    The result is in a pseudorandom order that depends on the images' bytes, and not on names or on the order
    of `files`. `find_groups` is not called if every file has a `group`.
    """
    digests = {file: _compute_digest(file) for file in files}
    sorted_files = sorted(files, key=lambda file: (digests[file], get_name_key(file.label)))
    key_lists: list[Sequence[Hashable]] = [
        [digests[file] for file in sorted_files],
        [file.group for file in sorted_files],
    ]
    if find_groups and not all(file.group for file in files):
        key_lists.append(find_groups(sorted_files))
    groups_by_rank = {}
    for indices in _join_by_keys(len(files), key_lists):
        members = [sorted_files[index] for index in indices]
        images = {(digests[file], get_name_key(file.label)) for file in members}
        # Unlike the lowest digest, the exclusive or does not favor large groups.
        rank = reduce(xor, {int.from_bytes(digest) for digest, _ in images})
        groups_by_rank[rank] = ImageGroup(members, Counter(class_key for _, class_key in images))
    return [groups_by_rank[rank] for rank in sorted(groups_by_rank)]


def split_holdout(groups: Sequence[ImageGroup]) -> tuple[list[ImageGroup], list[ImageGroup]]:
    """Split `groups` into training groups and a holdout of about a fifth of each class, and return both.

    Earlier groups are held out first. Every class keeps a training image.
    """
    class_sizes = count_class_images(groups)
    targets = {key: max(1, round(size / _HOLDOUT_DIVISOR)) for key, size in class_sizes.items()}
    holdout_counts: Counter[str] = Counter()
    holdout_indices = set()

    def hold_out_if_allowed(index: int) -> None:
        counts = groups[index].class_counts
        if all(holdout_counts[key] + count < class_sizes[key] for key, count in counts.items()):
            holdout_counts.update(counts)
            holdout_indices.add(index)

    for index, group in enumerate(groups):
        error_change = sum(
            abs(holdout_counts[key] + count - targets[key]) - abs(holdout_counts[key] - targets[key])
            for key, count in group.class_counts.items()
        )
        if error_change < 0:
            hold_out_if_allowed(index)
    # A class whose groups are all too large for its target is tested on the smallest.
    max_group_size = class_sizes.total() / 2
    for index, group in sorted(enumerate(groups), key=lambda item: item[1].class_counts.total()):
        has_untested_class = any(not holdout_counts[key] for key in group.class_counts)
        if has_untested_class and group.class_counts.total() <= max_group_size:
            hold_out_if_allowed(index)
    return (
        [group for index, group in enumerate(groups) if index not in holdout_indices],
        [group for index, group in enumerate(groups) if index in holdout_indices],
    )


def count_class_images(groups: Sequence[ImageGroup]) -> Counter[str]:
    """Return the number of distinct images in `groups` by the name key of their class."""
    class_counts: Counter[str] = Counter()
    for group in groups:
        class_counts.update(group.class_counts)
    return class_counts


def select_files(files: Sequence[LabeledFile], groups: Sequence[ImageGroup]) -> list[LabeledFile]:
    """Return those of `files` that are in `groups`, in their order."""
    members = {file for group in groups for file in group.files}
    return [file for file in files if file in members]


def count_leaked_images(domain: DomainFiles) -> int:
    """Return the number of test images of `domain` that have the same bytes as a training image.

    Raises:
        SpromptsError: One file is in both splits, possibly through a link.
    """
    train_stats = [(file, file.path.stat()) for file in domain.train]
    test_stats = [(file, file.path.stat()) for file in domain.test]
    # Only the files whose size occurs in both splits need to be hashed.
    shared_sizes = {stat.st_size for _, stat in train_stats} & {stat.st_size for _, stat in test_stats}
    train_digests = {_compute_digest(file) for file, stat in train_stats if stat.st_size in shared_sizes}
    train_files_by_inode = {(stat.st_dev, stat.st_ino): file for file, stat in train_stats}
    leaked_count = 0
    for file, stat in test_stats:
        if stat.st_size in shared_sizes and _compute_digest(file) in train_digests:
            if train_file := train_files_by_inode.get((stat.st_dev, stat.st_ino)):
                raise SpromptsError(
                    f"{train_file.path} and {file.path} are the same file, in both train and test"
                )
            leaked_count += 1
    return leaked_count


def _join_by_keys(item_count: int, key_lists: Sequence[Sequence[Hashable]]) -> list[list[int]]:
    """Return the sets of indices that equal keys in any of `key_lists` connect. None equals no key."""
    parents = list(range(item_count))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for keys in key_lists:
        first_indices: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            if key is not None:
                parents[find_root(index)] = find_root(first_indices.setdefault(key, index))
    indices_by_root = defaultdict(list)
    for index in range(item_count):
        indices_by_root[find_root(index)].append(index)
    return list(indices_by_root.values())


def _compute_digest(file: LabeledFile) -> bytes:
    return hashlib.sha256(_HASH_SEED + read_image_file(file.path)).digest()
