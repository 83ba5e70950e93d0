"""Installs external programs into the user's cache directory, without root privileges."""

import asyncio
import logging
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs
from filelock import FileLock

from sprompts.errors import SpromptsError

logger = logging.getLogger(__name__)


def get_cached_directory(name: str, populate: Callable[[Path], None]) -> Path:
    """Return the directory `name` in the user's cache, and call `populate` on it if it is not complete.

    A file lock lets only one of several concurrent processes call `populate`. If `populate` is interrupted,
    the next call starts again with an empty directory.
    """
    cache_root = platformdirs.user_cache_path("sprompts", ensure_exists=True)
    directory = cache_root / name
    # A marker file replaces the usual atomic rename, since conda packages embed their final path.
    completion_marker = cache_root / f"{name}.done"
    with FileLock(cache_root / f"{name}.lock"):
        if not (completion_marker.exists() and directory.is_dir()):
            completion_marker.unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            populate(directory)
            completion_marker.touch()
    return directory


def get_conda_bin_directory(*specs: str) -> Path:
    """Return the `bin` directory of a cached conda-forge environment, which is installed on first use.

    Args:
        specs: Conda match specifications, such as "openjdk 25.*".
    """
    cache_name = re.sub(r"\W+", "-", " ".join(specs)).strip("-")
    environment = get_cached_directory(cache_name, lambda prefix: install_conda_packages(specs, prefix))
    return environment / "bin"


def install_conda_packages(specs: Sequence[str], prefix: Path) -> None:
    """Install the conda-forge packages that match `specs`, with their dependencies, under `prefix`."""
    import rattler

    package_list = ", ".join(specs)
    logger.info("Installing %s from conda-forge into %s", package_list, prefix)
    try:
        virtual_packages = rattler.VirtualPackage.detect()
        records = asyncio.run(rattler.solve(["conda-forge"], specs, virtual_packages=virtual_packages))
        asyncio.run(rattler.install(records, prefix, show_progress=False, execute_link_scripts=False))
    except Exception as error:  # rattler's exceptions have no common base class.
        raise SpromptsError(f"could not install {package_list} from conda-forge: {error}") from error
