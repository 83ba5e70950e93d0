"""Manifests as labeling tools and dataset hubs export them, and directories that contain splits."""

import csv
import io

import pytest

from sprompts.data.labeled_files import list_domain_files, list_labeled_files
from sprompts.errors import SpromptsError

LABEL_STUDIO_HEADER = "annotation_id,annotator,{},created_at,id,image,lead_time,updated_at\n"


def create_tree(root, image_paths, manifests=None):
    """Create empty images, and the text files in `manifests` by relative path. Return `root`."""
    for relative_path, text in (dict.fromkeys(image_paths, "") | (manifests or {})).items():
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).write_text(text, encoding="utf-8")
    return root


def list_labels_by_id(path):
    return {file.id: file.label for file in list_labeled_files(path)}


def read_label(root, cell):
    stream = io.StringIO()
    csv.writer(stream).writerows([("path", "label"), ("a.png", cell)])
    return list_labeled_files(create_tree(root, ["a.png"], {"m.csv": stream.getvalue()}) / "m.csv")[0].label


def format_label_studio_export(urls, column="choice"):
    rows = [
        f'1,1,"{label}","2027-01-01",1,"{url}",2.5,""\n'
        for url, label in zip(urls, ["cat", "dog"], strict=True)
    ]
    return LABEL_STUDIO_HEADER.format(column) + "".join(rows)


@pytest.mark.parametrize(
    ("cells", "expected_error"),
    [
        (["NA", "nan", "NaN", "<NA>", "N/A", "NULL", "null", "None", "\\N"], "marks a missing value"),
        (
            ["#SPILL!", "#CALC!", "#DIV/0!", "#NAME?", "#WERT!", "#¡VALOR!", "#N/D", "Err:502"],
            "spreadsheet's error",
        ),
        (["=VLOOKUP(A2,B:C,2)"], "a formula"),
        (
            ['["a", "b"]', "['a', 'b']", '{"choices": ["a", "b"]}', '[{"x": 1}]', '{"a": 1}'],
            "a list or an object",
        ),
        (["[]", '{"choices": []}', "[null]"], "has no label"),
    ],
)
def test_cell_without_one_name_is_rejected(tmp_path, cells, expected_error):
    for cell in cells:
        with pytest.raises(SpromptsError, match=f"line 2: .*{expected_error}"):
            read_label(tmp_path, cell)


def test_names_that_resemble_placeholders_are_classes(tmp_path):
    for cell in ["none", "Na", "Nan", "#1", "#go!", "C#", "[unknown]", "{a}", "=", "-"]:
        assert read_label(tmp_path, cell) == cell
    for cell in ['["dog"]', "['dog']", '{"choices": ["dog"]}']:
        assert read_label(tmp_path, cell) == "dog"


@pytest.mark.parametrize("cell", ["NA", "N/A", "n/a", "nan", "NULL", "None", "undefined"])
def test_spelling_that_the_error_suggests_is_a_class(tmp_path, cell):
    with pytest.raises(SpromptsError) as error_info:
        read_label(tmp_path, cell)
    suggestion = str(error_info.value).split("'")[-2]
    assert read_label(tmp_path, suggestion).casefold() == cell.casefold()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,text,label\nimages/a 1.jpg,A cat,cat\nimages/b.png,A dog,dog\n"),
        (
            "metadata.jsonl",
            '{"file_name": "images/a 1.jpg", "label": "cat"}\n\n'
            '{"label": ["dog"], "x": {}, "file_name": "images/b.png"}\n',
        ),
        ("train.csv", "image_id,label\na 1.jpg,cat\nb.png,dog\n"),
        ("train.csv", "image_id,label\na 1,cat\nb,dog\n"),
        ("labels.csv", "Id,Target\nimages/a 1,cat\nimages/B.PNG,dog\n"),
        ("train.csv", "image_id,cat,dog\na 1,1.0,0.0\nb,0.0,1.0\n"),
        (
            "_classes.csv",
            "filename, Unlabeled, cat, dog, label\nimages/a 1.jpg, 0, 1, 0, 0\nimages/b.png, 0, 0, 1, 0",
        ),
        (
            "export.csv",
            format_label_studio_export(["/data/upload/3/0a1b2c3d-a_1.jpg", "/data/upload/3/ffffffff-b.png"]),
        ),
        (
            "export.csv",
            format_label_studio_export(
                ["/data/local-files/?d=set/images/a%201.jpg", "s3://bucket/images/b.png"], "species"
            ),
        ),
    ],
    ids=[
        "hub-csv",
        "hub-jsonl",
        "kaggle-name",
        "kaggle-id",
        "path-without-extension",
        "one-hot",
        "roboflow",
        "label-studio-upload",
        "label-studio-storage",
    ],
)
def test_exported_manifest_gives_its_images_and_labels(tmp_path, name, text):
    create_tree(tmp_path, ["images/a 1.jpg", "images/b.png", "images/unlisted.png"], {name: text})
    expected = {"images/a 1.jpg": "cat", "images/b.png": "dog"}
    assert list_labels_by_id(tmp_path / name) == expected
    if name.startswith(("metadata", "_classes")):
        assert list_labels_by_id(tmp_path) == expected


def test_training_ids_do_not_match_test_images(tmp_path):
    images = ["train_images/1.jpg", "test_images/1.jpg", "test_images/2.jpg"]
    create_tree(tmp_path, images, {"train.csv": "id,label\n1,cat\n"})
    assert list_labels_by_id(tmp_path / "train.csv") == {"train_images/1.jpg": "cat"}
    create_tree(tmp_path, [], {"train.csv": "id,label\n1,cat\n2,dog\n"})
    with pytest.raises(SpromptsError, match="line 3: there is no file '2'"):
        list_labeled_files(tmp_path / "train.csv")


@pytest.mark.parametrize(
    ("name", "text", "expected_error"),
    [
        ("m.csv", "image_id,breed\na,pug\n", "no 'label' column among 'image_id', 'breed'"),
        ("m.csv", "photo;label\na.png;cat\n", "no 'path' column among 'photo', 'label'"),
        ("m.csv", "id,photo,label\na,c.png,cat\n", "no 'path' column among 'id', 'photo', 'label'"),
        ("m.csv", "id,label\nb,cat\n", "line 2: 'b' may be .*masks/b.png or .*photos/b.jpg"),
        ("m.csv", "path,label\na.png,cat\nc.png,dog\n", "line 3: there is no file 'c.png'"),
        ("m.csv", "id,label\n,cat\n", "line 2: there is no file ''"),
        ("m.csv", LABEL_STUDIO_HEADER.format("color,shape"), "no 'label' column among .*'color', 'shape'"),
        ("m.jsonl", '{"file_name": "a.png", "text": "A cat"}', "no 'label' column among 'file_name', 'text'"),
        ("m.jsonl", '{"file_name": "a.png", "label": null}', "line 1: 'a.png' has no label"),
        ("m.jsonl", '{"file_name": "a.png", "label": NaN}', "line 1: .* missing value"),
        ("m.jsonl", '{"file_name": "a.png", "label": 1}\n{', "line 2: invalid JSON"),
        ("m.jsonl", "[]", "line 1: each line must be one JSON object"),
        ("m.parquet", "", "export the manifest as CSV or JSON Lines"),
        ("_classes.csv", "filename, cat, dog\na.png, 1, 1", "line 2: .* both 'cat' and 'dog'"),
        ("_classes.csv", "filename, cat, Unlabeled\na.png, 0, 1", "line 2: 'a.png' has no label"),
        ("_classes.csv", "filename, cat, dog\na.png, 1, 0\na.png, 2, 0", "line 3: .* instead of 0 or 1"),
        ("_classes.csv", "Pixel Value, Class\n0, background", "no 'path' column"),
    ],
    ids=range(17),
)
def test_incomplete_or_ambiguous_manifest_is_rejected(tmp_path, name, text, expected_error):
    create_tree(tmp_path, ["a.png", "photos/b.jpg", "masks/b.png", "masks/c.png"], {name: text})
    with pytest.raises(SpromptsError, match=expected_error):
        list_labeled_files(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "expected_labels"),
    [
        ("file_name,text\ncat/a.png,A cat\n", ["cat", "dog"]),
        ("file_name,label\ncat/a.png,0\ndog/b.png,1\n", ["cat", "dog"]),
        ("file_name,label\ncat/a.png,pet\ndog/b.png,pet\n", ["pet", "pet"]),
    ],
)
def test_metadata_file_replaces_class_directories_only_if_it_regroups_them(tmp_path, text, expected_labels):
    create_tree(tmp_path, ["cat/a.png", "dog/b.png"], {"metadata.csv": text})
    assert [file.label for file in list_labeled_files(tmp_path)] == expected_labels


@pytest.mark.parametrize(
    "paths",
    [
        "train/cat/a.jpg test/cat/b.jpg unlabeled/c.jpg",
        "train/a.jpg test/b.jpg",
        "training_set/cat/a.jpg test_set/cat/b.jpg single_prediction/c.jpg",
        "training_set/cat/a.jpg",
        "train/cat/a.jpg train/dog/b.jpg docs/figure.png",
        "seg_train/cat/a.jpg seg_test/cat/b.jpg seg_pred/c.jpg",
        "train2017/a.jpg val2017/b.jpg",
        "valid/cat/a.jpg test/cat/b.jpg",
        "bottle/train/good/a.jpg bottle/test/good/b.jpg bottle/ground_truth/c.png",
    ],
)
def test_splits_never_become_classes(tmp_path, paths):
    with pytest.raises(SpromptsError, match="contains splits, not classes"):
        list_labeled_files(create_tree(tmp_path, paths.split()))


@pytest.mark.parametrize(
    "paths",
    [
        "invalid/day/a.jpg invalid/night/a.jpg valid/day/b.jpg valid/night/b.jpg",
        "test_tube/a.jpg train_station/b.jpg",
        "bus/day/a.jpg car/day/a.jpg train/day/a.jpg train/night/a.jpg",
        "cat/train/a.jpg cat/test/b.jpg dog/train/c.jpg",
    ],
)
def test_classes_that_resemble_splits_are_read(tmp_path, paths):
    expected = {path: path.partition("/")[0] for path in paths.split()}
    assert list_labels_by_id(create_tree(tmp_path, paths.split())) == expected


def test_domain_may_have_suffixed_splits_with_manifests(tmp_path):
    manifests = {"day/test_set/_classes.csv": "filename, cat, dog\nb.jpg, 0, 1"}
    [domain] = list_domain_files(
        create_tree(tmp_path, ["day/training_set/cat/a.jpg", "day/test_set/b.jpg"], manifests)
    )
    assert [(file.id, file.label) for file in domain.train + domain.test] == [
        ("cat/a.jpg", "cat"),
        ("b.jpg", "dog"),
    ]


def list_labels_and_groups(root, text, name="m.csv"):
    create_tree(root, ["a.png", "b.png"], {name: text})
    return [(file.label, file.group) for file in list_labeled_files(root / name)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path,label,group\na.png,x,7\nb.png,y,", [("x", "7"), ("y", None)]),
        ("Group ID;File;Class\nNA;a.png;x\nclip 1;b.png;y", [("x", None), ("y", "clip 1")]),
        ("path,x,y,group\na.png,1,0,0\nb.png,0,1,1", [("x", "0"), ("y", "1")]),
        ("path,single,group\na.png,1,0\nb.png,0,1", [("single", None), ("group", None)]),
        (format_label_studio_export(["a.png", "b.png"], "group"), [("cat", None), ("dog", None)]),
    ],
    ids=["optional", "heading", "one-hot", "one-hot class", "Label Studio control"],
)
def test_group_column(tmp_path, text, expected):
    assert list_labels_and_groups(tmp_path, text) == expected


def test_group_in_json_lines_is_ignored_unless_it_is_a_name(tmp_path):
    text = '{"path": "a.png", "label": "x", "group": 3}\n{"path": "b.png", "label": "y", "group": {"id": 3}}'
    assert list_labels_and_groups(tmp_path, text, "m.jsonl") == [("x", "3"), ("y", None)]


def test_group_over_the_length_limit_is_rejected_with_its_line(tmp_path):
    with pytest.raises(SpromptsError, match=r"line 2: .* the limit is 500"):
        list_labels_and_groups(tmp_path, f"path,label,group\na.png,x,{'g' * 501}")


def test_class_directories_take_their_groups_from_the_directory_manifest(tmp_path):
    manifest = "file_name,label,group\ncat/a.png,0,first\ndog/b.png,1,second"
    create_tree(tmp_path, ["cat/a.png", "dog/b.png", "dog/c.png"], {"metadata.csv": manifest})
    expected = [("cat", "first"), ("dog", "second"), ("dog", None)]
    assert [(file.label, file.group) for file in list_labeled_files(tmp_path)] == expected
