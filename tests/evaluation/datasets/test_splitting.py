"""Properties of the generated holdout split."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.data.labeled_files import LabeledFile
from sprompts.evaluation.datasets import splitting

DETERMINISTIC = settings(derandomize=True, deadline=None, max_examples=40)
IMAGES_WITH_DUPLICATES = st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 25)), max_size=50)


def write_files(directory, images):
    """Write one file for each (label, content) pair of `images`, and return the labeled files."""
    files = []
    for index, (label, content) in enumerate(images):
        path = directory / f"{index}.png"
        path.write_text(str(content))
        files.append(LabeledFile(path, label, path.name))
    return files


def split_holdout(files, find_groups=None):
    parts = splitting.split_holdout(splitting.group_files(files, find_groups))
    return [splitting.select_files(files, groups) for groups in parts]


def find_groups_by_tens(files):
    return [int(file.path.read_text()) // 10 for file in files]


def read_sorted_contents(files):
    return sorted(file.path.read_text() for file in files)


@DETERMINISTIC
@given(st.dictionaries(st.sampled_from("abcd"), st.integers(1, 30)))
def test_fifth_of_each_class_is_held_out(tmp_path_factory, class_sizes):
    images = [(label, f"{label}{index}") for label, size in class_sizes.items() for index in range(size)]
    _, holdout_files = split_holdout(write_files(tmp_path_factory.mktemp("split"), images))
    holdout_counts = Counter(file.label for file in holdout_files)
    for label, size in class_sizes.items():
        assert holdout_counts[label] == {1: 0, 2: 1}.get(size, (size + 2) // 5)


@DETERMINISTIC
@given(IMAGES_WITH_DUPLICATES)
def test_split_is_complete_has_no_leak_and_trains_every_class(tmp_path_factory, images):
    files = write_files(tmp_path_factory.mktemp("split"), images)
    train_files, holdout_files = split_holdout(files)
    assert sorted(train_files + holdout_files) == sorted(files)
    assert not set(read_sorted_contents(train_files)) & set(read_sorted_contents(holdout_files))
    assert {file.label for file in train_files} == {file.label for file in files}


@DETERMINISTIC
@given(IMAGES_WITH_DUPLICATES, st.integers(0, 99))
def test_split_is_independent_of_paths_and_order(tmp_path_factory, images, seed):
    shuffled_images = random.Random(seed).sample(images, len(images))
    _, holdout_files = split_holdout(write_files(tmp_path_factory.mktemp("split"), images))
    _, shuffled_holdout_files = split_holdout(write_files(tmp_path_factory.mktemp("split"), shuffled_images))
    assert read_sorted_contents(holdout_files) == read_sorted_contents(shuffled_holdout_files)


def test_split_is_stable_across_machines_and_versions(tmp_path):
    _, holdout_files = split_holdout(write_files(tmp_path, [("a", index) for index in range(20)]))
    assert read_sorted_contents(holdout_files) == ["1", "15", "4", "6"]


@DETERMINISTIC
@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.integers(0, 150), st.sampled_from([None, None, *"xyz"])),
        max_size=50,
    )
)
def test_given_and_found_groups_stay_together_and_every_class_is_trained(tmp_path_factory, images):
    files = write_files(tmp_path_factory.mktemp("split"), [image[:2] for image in images])
    files = [file._replace(group=image[2]) for file, image in zip(files, images, strict=True)]
    train_files, holdout_files = split_holdout(files, find_groups_by_tens)
    assert not {file.group for file in train_files} & {file.group for file in holdout_files} - {None}
    if not all(file.group for file in files):
        assert not set(find_groups_by_tens(train_files)) & set(find_groups_by_tens(holdout_files))
    assert {file.label for file in train_files} == {file.label for file in files}
    assert len(train_files) + len(holdout_files) == len(files)


def test_fifth_of_each_class_is_held_out_in_whole_groups(tmp_path):
    files = write_files(tmp_path, [("ab"[index // 100], index) for index in range(200)])
    _, holdout_files = split_holdout(files, find_groups_by_tens)
    assert Counter(file.label for file in holdout_files) == {"a": 20, "b": 20}


def test_class_of_large_groups_is_tested_on_the_smallest(tmp_path):
    files = write_files(tmp_path, [("a", index) for index in range(19)])
    _, holdout_files = split_holdout(files, find_groups_by_tens)
    assert holdout_files == files[10:]


def test_groups_are_found_in_an_order_that_ignores_file_names(tmp_path_factory):
    def find_adjacent_pairs(files):
        return [index // 2 for index in range(len(files))]

    images = [("a", index) for index in range(20)]
    holdouts = [
        split_holdout(write_files(tmp_path_factory.mktemp("split"), ordered_images), find_adjacent_pairs)[1]
        for ordered_images in (images, images[1:] + images[:1])
    ]
    assert read_sorted_contents(holdouts[0]) == read_sorted_contents(holdouts[1])
