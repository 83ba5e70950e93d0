"""The contents of the built wheel."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[1]
INSTALL_PATHS = {
    "cli": "sprompts/cli",
    "daemon": "sprompts/daemon",
    "storage": "sprompts/storage",
    "alembic": "sprompts/storage/migrations",
    "sprompts": "sprompts",
}
DEVELOPMENT_SUFFIXES = {".pyc", ".mako"}


@pytest.fixture(scope="module")
def wheel_paths(tmp_path_factory):
    """The paths in a wheel. It is built from a copy, so that the checkout gets no build directories."""
    source_directory = tmp_path_factory.mktemp("source")
    for directory in INSTALL_PATHS:
        shutil.copytree(REPOSITORY / directory, source_directory / directory, symlinks=True)
    for file_name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / file_name, source_directory)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source_directory]
    subprocess.run(command, check=True)
    with zipfile.ZipFile(next(source_directory.glob("dist/*.whl"))) as archive:
        return set(archive.namelist())


def test_wheel_installs_one_top_level_package(wheel_paths):
    assert {path.split("/")[0] for path in wheel_paths if ".dist-info/" not in path} == {"sprompts"}


@pytest.mark.parametrize(("directory", "install_path"), INSTALL_PATHS.items())
def test_wheel_contains_every_module_and_data_file(wheel_paths, directory, install_path):
    root = REPOSITORY / directory
    files = [path for path in root.rglob("*") if path.is_file() and path.suffix not in DEVELOPMENT_SUFFIXES]
    expected = {f"{install_path}/{path.relative_to(root)}" for path in files}
    assert expected
    assert expected <= wheel_paths
