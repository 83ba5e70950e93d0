"""The cache between HTTP requests and the registry."""

import threading

import pytest

from sprompts.daemon.http import ttl_cache
from sprompts.errors import SpromptsError


def test_blocked_load_times_out_and_is_started_once(monkeypatch):
    unblock = threading.Event()
    load_count = 0

    def load_value():
        nonlocal load_count
        load_count += 1
        return unblock.wait(60)

    monkeypatch.setattr(ttl_cache, "LOAD_TIMEOUT_SECONDS", 0.05)
    cache = ttl_cache.TtlCache(load_value)
    for _ in range(3):
        with pytest.raises(SpromptsError, match="has not responded"):
            cache.get_value()
    monkeypatch.setattr(ttl_cache, "LOAD_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(ttl_cache, "TTL_SECONDS", 60)
    unblock.set()
    assert cache.get_value() is True
    assert load_count == 1
