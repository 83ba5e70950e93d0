"""Loading each dataset layout, and selecting its domains."""

import re
import subprocess
import sys

import pytest

from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.loader import load_dataset
from sprompts.evaluation.datasets.presets import PRESETS

TEN_FILES = "{0,1,2,3,4,5,6,7,8,9}.png"


def write_tree(root, *patterns):
    """Write a file with unique content at each path of `patterns`, which use shell brace expansion."""
    for pattern in patterns:
        if brace_group := re.search(r"\{(.*?)\}", pattern):
            write_tree(
                root, *(pattern.replace(brace_group[0], option, 1) for option in brace_group[1].split(","))
            )
        else:
            (root / pattern).parent.mkdir(parents=True, exist_ok=True)
            (root / pattern).write_text(pattern)
    return root


def get_split_sizes(domains):
    return [(name, len(train), len(test)) for name, train, test in domains]


def get_names(domains):
    return [domain.name for domain in domains]


def get_all_paths(dataset):
    return {file.path for _, train, test in (*dataset.learned, *dataset.unseen) for file in train + test}


def has_note(dataset, text):
    return any(text in note for note in dataset.notes)


def test_every_form_of_the_default_layout_is_loaded(tmp_path):
    write_tree(
        tmp_path,
        "d10/{train,test,val}/{Cat,dog}/1.png",
        "d10/test/dog/2.png",
        f"d2/{{CAT,train}}/{TEN_FILES}",
    )
    write_tree(
        tmp_path,
        "D1/{Train,VALID}/cat/1.png",
        f"d3/train/cat/{TEN_FILES}",
        "test_only/Test/cat/1.png",
        "notes.txt",
    )
    dataset = load_dataset(tmp_path)
    assert (dataset.name, dataset.layout) == (tmp_path.name, "folders")
    assert get_split_sizes(dataset.learned) == [("D1", 1, 1), ("d2", 16, 4), ("d3", 8, 2), ("d10", 2, 3)]
    assert get_split_sizes(dataset.unseen) == [("test_only", 0, 1)]
    assert {file.label for domain in dataset.learned for file in domain.train} == {"cat", "dog", "train"}
    assert dataset.notes == (
        "The validation directory is not used where there is a test directory: d10.",
        "No test split was given for d2, d3: a seeded fifth of each class is held out.",
    )


def test_order_and_unseen_select_domains(tmp_path):
    write_tree(
        tmp_path,
        "{a,b,c,Été}/{train,test}/x/1.png",
        f"unsplit/x/{TEN_FILES}",
        "test_only/test/x/1.png",
        "empty/a.txt",
    )
    dataset = load_dataset(tmp_path, order=["e\u0301TÉ", " A"], unseen=["unsplit", "b"])
    assert get_names(dataset.learned) == ["Été", "a"]
    assert get_split_sizes(dataset.unseen) == [("unsplit", 0, 10), ("b", 0, 1)]
    assert dataset.unseen[1].test[0].path == tmp_path / "b/test/x/1.png"
    assert has_note(dataset, "c, empty, test_only.")
    assert get_names(load_dataset(tmp_path, order=["b"]).unseen) == ["test_only"]


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"order": ["nihgt"]}, "--order names 'nihgt'.* is 'night'"),
        ({"unseen": ["dya"]}, "--unseen names 'dya'.* is 'day'"),
        ({"order": ["day", "DAY"]}, "'day' twice"),
        ({"order": ["day"], "unseen": ["Day"]}, "both --order and --unseen"),
        ({"order": ["test_only"]}, "only test images"),
        ({"unseen": ["day", "night"]}, "no domain to learn"),
        ({"preset": "cddb"}, "choose from cddb-hard"),
        ({"preset": "cddb-hard"}, "the preset learns gaugan, .*it has day, night, test_only"),
    ],
)
def test_invalid_domain_selection_is_rejected(tmp_path, options, expected_error):
    write_tree(tmp_path, "{day,night}/{train,test}/x/1.png", "test_only/test/x/1.png")
    with pytest.raises(SpromptsError, match=expected_error):
        load_dataset(tmp_path, **options)


@pytest.mark.parametrize(
    ("patterns", "expected_error"),
    [
        ([], "does not exist"),
        (["1.png"], "has no domains"),
        (["{train,test}/cat/1.png"], "contains splits, not domains"),
        (["{train,val}/{0_real,1_fake}/1.png"], "contains splits, not domains"),
        (["{cat,dog}/1.png"], "contains classes, not domains"),
        (["images/1.png", "list.csv"], "list.csv lists its images"),
        (["all/{day,night}/{train,test}/cat/1.png"], "all contains domains, not classes"),
        (["{all,more}/day/{train,val}/{0_real,1_fake}/1.png"], "all contains domains, not classes"),
        (["all/{day,night}/{cat,dog}/1.png"], "all seems to contain domains"),
        (["core50/core50_128x128/s1/o1/C_01_01_000.png"], "core50 contains core50"),
        (["day/{train,holdout}/cat/1.png"], "unclear whether these are splits or classes"),
        (["day/{train,val,valid}/cat/1.png"], "the same split"),
        (["day/{train,test}/1.png"], "no images in class directories"),
        (["day/test/cat/1.png"], "no domain to learn"),
        (["day/{cat,dog}/1.png"], "no image to test on"),
        (["s1/o1/C_01_01_{000,001}.png"], "no image to test on; name a domain with --unseen"),
        (["s1/{o1,o51}/C_1.png"], "o51 is not one of CORe50's objects"),
        (["a/{train,val}/{0_real,1_fake}/1.png", "a/val/2_other/1.png"], "neither 0_real nor 1_fake"),
    ],
)
def test_invalid_directory_tree_is_rejected(tmp_path, patterns, expected_error):
    with pytest.raises(SpromptsError, match=expected_error):
        load_dataset(write_tree(tmp_path / "set", *patterns))


def test_leakage_between_given_splits_is_reported(tmp_path):
    write_tree(tmp_path, "day/train/cat/a.png", "day/test/cat/{b,cc}.png")
    assert load_dataset(tmp_path).notes == ()
    (tmp_path / "day/test/cat/b.png").write_text("day/train/cat/a.png")
    assert has_note(load_dataset(tmp_path), "1 of the 2 test images of day are copies")
    (tmp_path / "day/test/cat/link.png").symlink_to(tmp_path / "day/train/cat/a.png")
    with pytest.raises(SpromptsError, match=r"a\.png and .*link\.png are the same file"):
        load_dataset(tmp_path)


def test_error_names_a_dangling_symlink(tmp_path):
    (write_tree(tmp_path, f"day/cat/{TEN_FILES}") / "day/cat/absent.png").symlink_to("nowhere")
    with pytest.raises(SpromptsError, match=r"absent\.png cannot be read"):
        load_dataset(tmp_path)


def test_untrained_classes_and_untested_domains_are_noted(tmp_path):
    dataset = load_dataset(
        write_tree(tmp_path, "a/train/cat/1.png", "a/test/{Cat,owl,Dog}/1.png", "b/dog/1.png")
    )
    assert has_note(dataset, "No domain has training images of 'owl', the class of 1 test image")
    assert has_note(dataset, "learned and not tested: b.")


def test_validation_uses_no_test_image(tmp_path):
    write_tree(
        tmp_path,
        f"{{a,u}}/{{train,test}}/x/{TEN_FILES}",
        f"{{b,unsplit}}/x/{TEN_FILES}",
        "test_only/test/x/1.png",
    )
    default_dataset = load_dataset(tmp_path, unseen=["u", "unsplit"])
    validation_dataset = load_dataset(tmp_path, unseen=["u", "unsplit"], validate=True)
    assert get_split_sizes(validation_dataset.learned) == [("a", 8, 2), ("b", 6, 2)]
    assert get_split_sizes(validation_dataset.unseen) == [("u", 0, 2)]
    test_paths = {
        file.path for domain in default_dataset.learned + default_dataset.unseen for file in domain.test
    }
    assert not get_all_paths(validation_dataset) & test_paths
    assert has_note(validation_dataset, "non-test images: unsplit, test_only.")


def write_manifest(root, text):
    write_tree(root, f"img/{TEN_FILES}")
    (root / "samples.csv").write_text(text)
    return root / "samples.csv"


def test_manifest_is_loaded(tmp_path):
    rows = ["Day;Train;0.png;Cat", "day;val;1.png;cat", "test_only;TEST;2.png;cat"]
    rows += [f"night;;{number}.png;cat" for number in range(3, 8)]
    text = "\n".join(["Domain;Split;File;Class", *(re.sub(r"(\d\.png)", r"img/\1", row) for row in rows)])
    dataset = load_dataset(write_manifest(tmp_path, text))
    assert (dataset.name, dataset.layout) == ("samples", "manifest")
    assert get_split_sizes(dataset.learned) == [("Day", 1, 1), ("night", 4, 1)]
    assert [tuple(file) for file in dataset.unseen[0].test] == [
        (tmp_path / "img/2.png", "Cat", "img/2.png", None)
    ]


@pytest.mark.parametrize(
    ("rows", "expected_error"),
    [
        ("img/0.png,x,,train", "line 2: .* has no domain"),
        ("img/0.png,x,#REF!,train", "line 2: the domain .* a spreadsheet's error"),
        ("img/0.png,x,a,dev", "line 2: the split 'dev' is not"),
        ("img/0.png,x,a,train\nimg/1.png,x,a,", "line 3: the split is empty"),
        ("img/0.png,x,a,train\nimg/0.png,x,a,test", "line 3: .* both 'train' and 'test'"),
        ("img/0.png,x,a,train\nimg/0.png,x,b,train", "line 3: .* both 'a' and 'b'"),
        ("img/0.png,x,a,train\nimg/../img/0.png,x,a,test", "the same file"),
        ("img/0.png,x,1,train\nimg/1.png,x,1.0,test", "both 1 and 1.0 as domains"),
    ],
)
def test_ambiguous_manifest_is_rejected(tmp_path, rows, expected_error):
    with pytest.raises(SpromptsError, match=expected_error):
        load_dataset(write_manifest(tmp_path, f"path,label,domain,split\n{rows}"))


@pytest.mark.parametrize("text", ["", "path,label\nimg/0.png,x", "img/0.png,x", "img/0.png,x,day"])
def test_manifest_requires_a_domain_column(tmp_path, text):
    with pytest.raises(SpromptsError, match="'path', 'label' and 'domain'"):
        load_dataset(write_manifest(tmp_path, text))


def test_cddb_is_loaded(tmp_path):
    label_files = "{0_real,1_fake}/1.png"
    write_tree(
        tmp_path, f"{{biggan,crn,deepfake,gaugan,san,whichfaceisreal,wild}}/{{train,val}}/{label_files}"
    )
    write_tree(tmp_path, f"glow/{{train,val}}/{{black_hair,blond_hair}}/{label_files}")
    dataset = load_dataset(tmp_path, preset="cddb-hard")
    assert (dataset.name, dataset.layout) == ("cddb-hard", "cddb")
    assert get_names(dataset.learned) == ["gaugan", "biggan", "wild", "whichfaceisreal", "san"]
    assert get_split_sizes(dataset.unseen) == [("deepfake", 0, 2), ("glow", 0, 4)]
    assert [file.label for file in dataset.unseen[1].test] == ["real", "fake", "real", "fake"]
    assert dataset.learned[0].test[1][:2] == (tmp_path / "gaugan/val/1_fake/1.png", "fake")
    assert has_note(dataset, "stargan_gf, which the dataset lacks")
    assert has_note(dataset, "crn.")
    assert len(load_dataset(tmp_path).learned) == 8

    with_order_override = load_dataset(tmp_path, preset="cddb-hard", order=["glow", "san"])
    assert (get_names(with_order_override.learned), get_names(with_order_override.unseen)) == (
        ["glow", "san"],
        ["deepfake"],
    )
    with_unseen_override = load_dataset(tmp_path, preset="cddb-hard", unseen=["wild"])
    assert (len(with_unseen_override.learned), get_names(with_unseen_override.unseen)) == (4, ["wild"])


@pytest.mark.parametrize("subdirectory", ["", "core50_128x128"])
def test_core50_is_loaded(tmp_path, subdirectory):
    for recording in range(1, 12):
        for object_number in (1, 10, 11, 50):
            write_tree(
                tmp_path,
                f"core50_128x128/s{recording}/o{object_number}/C_{recording:02}_{object_number:02}_{{000,001}}.png",
            )
    write_tree(tmp_path, "core50_128x128/{labels,LUP,paths}.pkl")
    dataset = load_dataset(tmp_path / subdirectory, preset="core50")
    assert get_split_sizes(dataset.learned) == [(f"s{number}", 8, 0) for number in (11, 4, 2, 9, 1, 6, 5, 8)]
    assert get_split_sizes(dataset.unseen) == [("s3", 0, 8), ("s7", 0, 8), ("s10", 0, 8)]
    assert {file.path.parent.name: file.label for file in dataset.unseen[0].test} == {
        "o1": "plug adapter 1",
        "o10": "mobile phone 5",
        "o11": "scissors 1",
        "o50": "remote control 5",
    }
    assert dataset.notes == ()
    default_dataset = load_dataset(tmp_path / subdirectory)
    assert get_names(default_dataset.learned) == [f"s{number}" for number in (1, 2, 4, 5, 6, 8, 9, 11)]
    assert default_dataset.unseen == dataset.unseen
    validation_dataset = load_dataset(tmp_path / subdirectory, validate=True)
    assert (get_split_sizes(validation_dataset.learned)[0], validation_dataset.unseen) == (("s1", 4, 4), [])


def write_domainnet(root):
    for domain in ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"):
        for image_number, split in enumerate(("train", "test")):
            classes = {0: "aircraft_carrier", 307: "The_Eiffel_Tower", 327: "t-shirt"}
            if (domain, split) == ("painting", "train"):
                del classes[327]  # The published list lacks this class too.
            class_numbers = {
                f"{domain}/{name}/{domain}_{class_number + 1:03}_{image_number:06}.jpg": class_number
                for class_number, name in classes.items()
            }
            write_tree(root, *class_numbers)
            (root / f"{domain}_{split}.txt").write_text(
                "".join(f"{path} {number}\n" for path, number in class_numbers.items())
            )
    return root


def test_domainnet_is_loaded(tmp_path):
    dataset = load_dataset(write_domainnet(tmp_path), preset="domainnet")
    assert (dataset.layout, dataset.unseen, dataset.notes) == ("domainnet", [], ())
    assert get_split_sizes(dataset.learned)[1:4] == [
        ("infograph", 3, 3),
        ("painting", 2, 3),
        ("quickdraw", 3, 3),
    ]
    painting = dataset.learned[2]
    assert [file.label for file in painting.test] == ["aircraft carrier", "The Eiffel Tower", "t-shirt"]
    assert painting.test[2].path == tmp_path / "painting/t-shirt/painting_328_000001.jpg"
    assert load_dataset(tmp_path).learned == dataset.learned


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (None, "real_test.txt is missing"),
        ("\r\n", "lists no images"),
        ("\nreal/t-shirt/real_328_000001.jpg", "line 2: expected"),
        ("real/t-shirt/absent.jpg 327", "line 1: there is no file"),
        ("real/t-shirt/real_328_000000.jpg 327", "in both real_train.txt and real_test.txt"),
    ],
)
def test_invalid_domainnet_list_is_rejected(tmp_path, text, expected_error):
    (write_domainnet(tmp_path) / "real_test.txt").unlink()
    if text:
        (tmp_path / "real_test.txt").write_text(text)
    with pytest.raises(SpromptsError, match=expected_error):
        load_dataset(tmp_path)


def test_preset_on_another_layout_is_noted(tmp_path):
    write_tree(tmp_path, *(f"{name.title()}/x/{TEN_FILES}" for name in PRESETS["domainnet"].order))
    assert has_note(load_dataset(tmp_path, preset="domainnet"), "not the published layout of domainnet")


def test_loader_imports_neither_torch_nor_pillow():
    code = "import sys, sprompts.evaluation.datasets.loader; print({'torch', 'PIL'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def write_grouped_manifest(root, rows):
    """Write a manifest of the domain `day` from (label, group, split) `rows`, and its images."""
    write_tree(root, *(f"{index}.png" for index in range(len(rows))))
    lines = [f"{index}.png,day,{','.join(map(str, row))}" for index, row in enumerate(rows)]
    (root / "set.csv").write_text("\n".join(["path,domain,label,group,split", *lines]))
    return root / "set.csv"


def test_test_and_validation_splits_keep_the_groups_of_a_manifest_together(tmp_path):
    rows = [("cat", index // 4, "") for index in range(40)] + [("dog", "one clip", "")] * 3
    manifest_path = write_grouped_manifest(tmp_path, rows)
    tested = load_dataset(manifest_path, find_groups=lambda files: 1 / 0)
    validated = load_dataset(manifest_path, validate=True)
    splits = [tested.learned[0].test, validated.learned[0].test, validated.learned[0].train]
    assert [len(files) for files in splits] == [8, 4, 31]
    assert sum(len({file.group for file in files}) for files in splits) == 11
    assert tested.notes[:2] == (
        "The 43 images of day form 11 group(s) of related images, and no group is split.",
        "Too few groups in day to hold any out, so not tested: 'dog'.",
    )


def test_group_in_both_given_splits_is_reported(tmp_path):
    rows = [("cat", 1, "train"), ("cat", "", "train"), ("cat", 1, "test"), ("cat", "", "test")]
    assert load_dataset(write_grouped_manifest(tmp_path, rows)).notes == (
        "1 of the 2 test images of day share a `group` with its training images.",
    )


def test_normal_class_must_be_trained_in_every_learned_domain(tmp_path):
    root = write_tree(tmp_path, "day/{train,test}/{Ok,dent}/1.png", "night/{train,test}/ok/1.png")
    assert load_dataset(root, normal="OK").normal_class == "Ok"
    with pytest.raises(SpromptsError, match="--normal is 'dent', which is no training class of 'night'"):
        load_dataset(root, normal="dent")
