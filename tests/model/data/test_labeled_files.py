"""Listing of labeled files from class directories, CSV manifests and directory trees of domains."""

import csv
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.core.names import normalize_name
from sprompts.core.session import Sample
from sprompts.data.labeled_files import FileSamples, list_domain_files, list_labeled_files
from sprompts.errors import SpromptsError


def create_files(root, *relative_paths):
    """Create files whose content is their relative path, and return `root`."""
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).write_bytes(os.fsencode(relative_path))
    return root


def list_ids_and_labels(path):
    return [(file.id, file.label) for file in list_labeled_files(path)]


def write_manifest(root, content):
    create_files(root, "img/a.png", "img/é.png")
    (root / "m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return root / "m.csv"


def test_hidden_and_system_files_are_ignored_silently(tmp_path, caplog):
    ignored_paths = [".DS_Store", "cat/Thumbs.db", "cat/._a.jpg", "__MACOSX/cat/a.jpg", "dog/.cache/x.png"]
    create_files(tmp_path, "cat/a.jpg", "cat/2024/B.JPEG", "dog/c", *ignored_paths)
    (tmp_path / "empty").mkdir()
    assert list_ids_and_labels(tmp_path) == [
        ("cat/2024/B.JPEG", "cat"),
        ("cat/a.jpg", "cat"),
        ("dog/c", "dog"),
    ]
    assert not caplog.records


def test_skipped_files_are_logged(tmp_path, caplog):
    create_files(tmp_path, "cat/a.jpg", "cat/a.xml", "unlabeled.jpg")
    assert list_ids_and_labels(tmp_path) == [("cat/a.jpg", "cat")]
    assert "Skipped 2 file(s)" in caplog.text


def test_named_pipe_is_skipped(tmp_path):
    os.mkfifo(create_files(tmp_path, "cat/a.jpg") / "cat/pipe")
    assert list_ids_and_labels(tmp_path) == [("cat/a.jpg", "cat")]


def test_spellings_of_one_class_are_unified(tmp_path):
    create_files(tmp_path, "Cat/a.jpg", "cat /a.jpg")
    assert list_ids_and_labels(tmp_path) == [("Cat/a.jpg", "Cat"), ("cat /a.jpg", "Cat")]


def test_symbolic_links_are_followed_except_cycles(tmp_path):
    create_files(tmp_path, "set/cat/a.jpg", "elsewhere/b.jpg")
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/cat/up").symlink_to(tmp_path / "set")
    assert list_ids_and_labels(tmp_path / "set") == [("cat/a.jpg", "cat"), ("dog/b.jpg", "dog")]


def test_non_utf8_file_name_is_escaped_in_the_id(tmp_path):
    assert list_ids_and_labels(create_files(tmp_path, "cat/\udce9.jpg")) == [("cat/\\xe9.jpg", "cat")]


def test_class_may_be_named_train(tmp_path):
    files = list_labeled_files(create_files(tmp_path, "bus/a.jpg", "train/night/a.jpg"))
    assert [file.label for file in files] == ["bus", "train"]


@pytest.mark.parametrize(
    ("paths", "expected_error"),
    [
        ([], "does not exist"),
        (["a.jpg"], "no images in class directories"),
        (["train/cat/a.jpg", "test/cat/b.jpg"], "contains splits"),
        (["day/train/cat/a.jpg", "day/test/cat/b.jpg"], "contains splits"),
        (["a\x1bb/a.jpg"], "must be renamed"),
    ],
)
def test_invalid_directory_layout_is_rejected(tmp_path, paths, expected_error):
    with pytest.raises(SpromptsError, match=expected_error):
        list_labeled_files(create_files(tmp_path / "set", *paths))


@pytest.mark.parametrize(
    "content",
    [
        "path,label\nimg/a.png,cat\nimg/é.png,7\n",
        "\ufeffFile Name;Class\r\nimg\\a.png;cat\r\n;\r\nimg\\é.png;7\r\n",
        "Images, March\n\nid\tLABEL\tfile\t\n1\tcat\timg/a.png\t\n2\t7\timg/e\u0301.png\t\n",
        'sep=,\n"path", "label"\n./img/a.png , "cat"\nimg/é.png,7\nimg/a.png,CAT',
        "path,label\nimg/a.png,cat\npath,label\nimg/é.png,7\n",
        "img/a.png;cat\nimg/é.png;7\n",
    ],
    ids=["plain", "excel", "titled-tsv", "spaces-and-duplicate", "concatenated", "no-header"],
)
def test_manifest_dialects_give_the_same_files(tmp_path, content):
    assert list_ids_and_labels(write_manifest(tmp_path, content)) == [
        ("img/a.png", "cat"),
        ("img/é.png", "7"),
    ]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("", "needs a header"),
        ("foo,bar\nimg/a.png,cat", "needs a header"),
        ("path,label", "lists no images"),
        ("path,label,Label\nimg/a.png,cat,dog", "two columns named 'label'"),
        ("path,label\n\nimg/b.png,cat", "line 3: there is no file 'img/b.png'"),
        ("path,label\nimg/a.png,", "line 2: .* has no label"),
        ("path,label\nimg/a.png,big, red", "line 2: more than 2 cells"),
        ("path,label\nimg/a.png,cat\nimg/a.png,dog", "line 3: .* both 'cat' and 'dog'"),
        (
            'path,label,note\nimg/a.png,cat,"5 mm\nimg/é.png,dog,',
            "line 2: a quote is opened and never closed",
        ),
        ("path,label\nimg/a.png,7\nimg/é.png,7.0", "both 7 and 7.0"),
        ("path,label\nimg/a.png,#N/A", "line 2: .* a spreadsheet's error"),
        ("path,label\nimg/é.png,7".encode("cp1252"), "not UTF-8"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, content, expected_error):
    with pytest.raises(SpromptsError, match=expected_error):
        list_labeled_files(write_manifest(tmp_path, content))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(" ,;|\"'\\aé猫0").map("x{}".format), st.sampled_from(",;\t|"), st.booleans())
def test_label_round_trips_through_csv_writer(tmp_path_factory, label, delimiter, has_header):
    path = write_manifest(tmp_path_factory.mktemp("manifest"), "")
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("path", "label")] * has_header + [("img/a.png", label)]
        )
    assert list_ids_and_labels(path) == [("img/a.png", normalize_name(label))]


def test_file_samples_are_read_on_access(tmp_path):
    samples = FileSamples(list_labeled_files(create_files(tmp_path, "cat/a.jpg", "dog/b.jpg")))
    (tmp_path / "dog/b.jpg").write_bytes(b"later")
    assert list(samples) == [Sample(b"cat/a.jpg", "cat"), Sample(b"later", "dog")]
    assert list(samples[1:]) == [samples[-1]]


def test_domains_are_sorted_by_name(tmp_path):
    create_files(tmp_path, "README.md", "Night/Train/a/1.png", "Night/TEST/a/2.png")
    create_files(tmp_path, "day/train/a/3.png", "day/test/b/4.png")
    first_ids = [(name, train[0].id, test[0].id) for name, train, test in list_domain_files(tmp_path)]
    assert first_ids == [("day", "a/3.png", "b/4.png"), ("Night", "a/1.png", "a/2.png")]


@pytest.mark.parametrize(
    ("paths", "expected_error"),
    [
        (["x.png"], "has no domains"),
        (["day/train/a/1.png"], "needs one test directory"),
        (["Day/train/a/1.png", "Day/test/a/1.png", "day/train/a/1.png"], "the same domain"),
    ],
)
def test_invalid_domain_tree_is_rejected(tmp_path, paths, expected_error):
    with pytest.raises(SpromptsError, match=expected_error):
        list_domain_files(create_files(tmp_path, *paths))
