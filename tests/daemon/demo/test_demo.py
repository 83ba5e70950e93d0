"""`sprompts demo` and `sprompts bench`."""

import json
import shutil
import sys
import tempfile
from collections import Counter

import pytest

from sprompts.cli.main import run_command
from sprompts.daemon.demo import benchmark, digits
from sprompts.daemon.demo.scenario import run_demo
from sprompts.daemon.settings import Settings
from sprompts.data.labeled_files import list_domain_files
from sprompts.errors import SpromptsError


@pytest.fixture
def temporary_root(tmp_path, monkeypatch):
    """The directory in which `tempfile` creates its directories during the test."""
    directory = tmp_path / "temporary"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.fixture
def dataset_root(tmp_path, make_samples):
    for domain_index, domain in enumerate(["day", "night"]):
        for seed, split in enumerate(["train", "test"]):
            for index, (image, label, _) in enumerate(make_samples(domain_index, seed=seed)):
                path = tmp_path / "data" / domain / split / label / f"{index}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(image)
    return tmp_path / "data"


def test_digit_domains_are_balanced_and_disjoint(tmp_path):
    digits.write_digit_domains(tmp_path)
    domains = list_domain_files(tmp_path)
    assert [domain.name for domain in domains] == ["chalk", "paper", "photo"]
    for domain in domains:
        assert set(Counter(file.label for file in domain.train).values()) == {digits.TRAIN_IMAGES_PER_CLASS}
    scan_indices = [file.path.stem for domain in domains for file in (*domain.train, *domain.test)]
    assert len(set(scan_indices)) == len(scan_indices)


def test_demo_runs_every_step_and_leaves_no_files(dataset_root, temporary_root, tiny_clip, tmp_path, capsys):
    user_flags = ["--home", f"{tmp_path}/user", "--database-url", f"sqlite:///{tmp_path}/user.db"]
    assert run_command(["demo", str(dataset_root), "--backbone", tiny_clip, *user_flags]) == 0
    stdout = capsys.readouterr().out
    step_names = [line.split("  ")[0] for line in stdout.splitlines() if "%" in line]
    assert step_names == ["zero-shot", "learned day", "learned night", "rolled back night"]
    assert "32 of 32 predictions equal those from before" in stdout
    assert not list(temporary_root.glob("sprompts*"))
    assert not list(tmp_path.glob("user*"))


def test_demo_fails_on_a_domain_with_too_few_valid_images(dataset_root, temporary_root, tiny_clip):
    for path in (dataset_root / "day/train/a").iterdir():
        path.write_text("not an image")
    with pytest.raises(SpromptsError, match=r"Training failed for the domain day: .*1 class"):
        list(run_demo(Settings(backbone=tiny_clip), dataset_root, lambda stage, fraction: None))
    assert not list(temporary_root.glob("sprompts*"))


def test_benchmark_measures_sprompts_and_every_baseline(
    dataset_root, temporary_root, tiny_clip, tmp_path, monkeypatch, capsys
):
    def populate_directory(name, populate):
        (tmp_path / name).mkdir()
        populate(tmp_path / name)
        return tmp_path / name

    monkeypatch.setattr(benchmark, "get_cached_directory", populate_directory)
    monkeypatch.setitem(sys.modules, "nncf", None)
    photo_backbone = shutil.copytree(tiny_clip, tmp_path / "photo-backbone")
    flags = ["--backbone", f"{photo_backbone}+{tiny_clip}", "--rounds", "1", "--seconds", "0", "--json"]
    assert run_command(["bench", str(dataset_root), *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result) == ["device", "threads", "backbone", "serving", "learning", "notes"]
    assert result["backbone"] == tiny_clip  # The images are thumbnails.
    rows = {row["name"]: row for row in result["serving"]}
    assert list(rows) == [
        "sprompts through Kafka",
        "sprompts in Python",
        "bare encoder",
        "tuned two-pass",
        "as published",
        "ONNX Runtime int8",
        "ONNX Runtime int8 at our resolution",
    ]
    assert result["notes"] == ["To compare with OpenVINO int8 too, run `pip install 'sprompts[bench]'`."]
    assert rows["ONNX Runtime int8"]["configuration"].startswith("56 px")
    assert rows["ONNX Runtime int8 at our resolution"]["configuration"].startswith("32 px")
    kafka_throughput = rows["sprompts through Kafka"]["images_per_second"]
    bare_throughput = rows["bare encoder"]["images_per_second"]
    for row in rows.values():
        assert list(row)[:4] == ["name", "images_per_second", "times_bare", "lone_ms"]
        assert row["kafka_speedup"] == kafka_throughput / row["images_per_second"]
        assert row["times_bare"] == row["images_per_second"] / bare_throughput
    assert list(result["learning"]) == ["images", "seconds", "s_liprompts_seconds"]
    assert result["learning"]["images"] == 32
    assert not list(temporary_root.glob("sprompts*"))
