"""The cache of downloaded programs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sprompts.daemon.local_broker.tool_cache import get_cached_directory


def test_directory_is_populated_once_and_partial_content_is_discarded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    populated_directories = []

    def populate_and_interrupt(directory):
        (directory / "partial").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_cached_directory("tool", populate_and_interrupt)
    with ThreadPoolExecutor(4) as pool:
        directories = set(
            pool.map(lambda _: get_cached_directory("tool", populated_directories.append), range(4))
        )
    assert populated_directories == list(directories)
    assert list(populated_directories[0].iterdir()) == []
