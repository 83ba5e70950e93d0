"""The source digest in every cache key must cover all code that can affect a result."""

import subprocess
import sys
from pathlib import Path

import pytest

from sprompts.evaluation.cache.fingerprints import PACKAGE_ROOT, find_source_files, hash_source_files

LIST_IMPORTED_FILES = """
import sys
import sprompts.evaluation.comparison
import sprompts.evaluation.datasets.loader

for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "sprompts":
        print(module.__file__)
"""


def write_module(root, relative_path, source):
    path = root / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    return path


def test_every_module_that_a_comparison_imports_is_hashed():
    command = [sys.executable, "-c", LIST_IMPORTED_FILES]
    output = subprocess.run(command, cwd=PACKAGE_ROOT.parent, capture_output=True, text=True, check=True)
    imported_files = {Path(line).resolve() for line in output.stdout.splitlines()}
    assert (PACKAGE_ROOT / "model.py").resolve() in imported_files
    assert imported_files <= {path.resolve() for path in find_source_files(PACKAGE_ROOT)}


@pytest.mark.parametrize("relative_path", ["model.py", "added/nested/module.py", "training/storage/file.py"])
def test_adding_editing_or_renaming_any_module_changes_the_digest(tmp_path, relative_path):
    digests = [hash_source_files(tmp_path)]
    path = write_module(tmp_path, relative_path, "SCALE = 1")
    digests.append(hash_source_files(tmp_path))
    path.write_text("SCALE = 2")
    digests.append(hash_source_files(tmp_path))
    path.rename(path.with_name("renamed.py"))
    digests.append(hash_source_files(tmp_path))
    assert len(set(digests)) == 4


@pytest.mark.parametrize(
    "relative_path",
    ["cli/main.py", "daemon/serve.py", "storage/schema.py", "evaluation/report/page.py", "__pycache__/a.pyc"],
)
def test_files_that_cannot_affect_results_do_not_change_the_digest(tmp_path, relative_path):
    write_module(tmp_path, "model.py", "SCALE = 1")
    expected_digest = hash_source_files(tmp_path)
    write_module(tmp_path, relative_path, "SCALE = 2")
    assert hash_source_files(tmp_path) == expected_digest
