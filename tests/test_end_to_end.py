"""Runs `benchmarks/end_to_end.py` on a few real images, with CLIP ViT-B/16 and a real broker."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "end_to_end.py"
IMAGES_PER_CLASS = {"train": 7, "test": 3}


@pytest.mark.real_weights
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("dataset_name", "domains"),
    [("pacs", ["art_painting", "cartoon", "photo", "sketch"]), ("digits", ["mnist", "usps"])],
)
def test_domains_are_learned_served_and_rolled_back(
    dataset_name, domains, shared_data, tmp_path, monkeypatch
):
    for domain in domains:
        for split, image_count in IMAGES_PER_CLASS.items():
            for source_directory in (shared_data / dataset_name / domain / split).iterdir():
                class_directory = tmp_path / domain / split / source_directory.name
                class_directory.mkdir(parents=True)
                for file in sorted(source_directory.iterdir())[:image_count]:
                    (class_directory / file.name).symlink_to(file)
    monkeypatch.setenv("SPROMPTS_BACKBONE", "ViT-B-16")
    monkeypatch.setenv("SPROMPTS_EPOCHS", "2")  # Limits the duration on a CPU with neither int8 nor bf16.

    result = json.loads(subprocess.check_output([sys.executable, SCRIPT, tmp_path]))

    assert result["sessions"] == len(domains)
    assert result["accuracy"] >= 0.85
    assert result["routing_accuracy"] >= 0.85
    for change in (result["changed_after_rollback"], result["changed_after_restart"]):
        assert change["predictions"] == 0
        assert change["confidence"] < 0.05  # Rounding in bf16 depends on the batch size.
    assert result["exit_status"] == 0
