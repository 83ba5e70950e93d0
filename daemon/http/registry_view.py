"""The registry data behind the status page and `/metrics`, cached so that requests share each read."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sprompts.daemon.http.centroid_map import CentroidMap, CentroidMapBuilder
from sprompts.daemon.http.ttl_cache import TtlCache
from sprompts.daemon.runtime.status_report import StatusReport, get_status_report
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.storage.monitoring.counts import load_traffic_series
from sprompts.storage.registry import Registry
from sprompts.storage.status.recent import list_latest_events, list_latest_sessions
from sprompts.storage.status.snapshot import RegistryStatus

MAX_TIMELINE_SESSIONS = 500
MAX_EVENTS = 50
BUCKET_SECONDS_BY_RANGE = {"hour": 60, "week": 3600}


@dataclass(frozen=True, kw_only=True)
class _Caches:
    report: TtlCache[StatusReport]
    page_json: TtlCache[dict[str, Any]]
    centroid_map: TtlCache[CentroidMap]
    traffic_json: Mapping[str, TtlCache[dict[str, Any]]]


class RegistryView:
    """Reads each part at most once per second, however many requests there are.

    Every getter raises SpromptsError before `attach_registry`, and while the registry is unavailable.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._caches: _Caches | None = None

    def attach_registry(self, registry: Registry) -> None:
        self._caches = _Caches(
            report=TtlCache(partial(get_status_report, registry)),
            page_json=TtlCache(partial(self._load_page_json, registry)),
            centroid_map=TtlCache(CentroidMapBuilder(registry).get_current_map),
            traffic_json={
                time_range: TtlCache(partial(_load_traffic_json, registry, bucket_seconds))
                for time_range, bucket_seconds in BUCKET_SECONDS_BY_RANGE.items()
            },
        )

    def get_status(self) -> RegistryStatus:
        return self._get_caches().report.get_value().status

    def get_page_json(self) -> dict[str, Any]:
        """Return the body of /status.json."""
        return self._get_caches().page_json.get_value()

    def get_map_json(self) -> dict[str, Any]:
        """Return the body of /map.json."""
        return self._get_caches().centroid_map.get_value().to_json()

    def get_traffic_json(self, time_range: str) -> dict[str, Any]:
        """Return the body of /hour.json or /week.json. `time_range` is a key of BUCKET_SECONDS_BY_RANGE."""
        return self._get_caches().traffic_json[time_range].get_value()

    def _get_caches(self) -> _Caches:
        if self._caches is None:
            raise SpromptsError("The daemon is still opening its registry.")
        return self._caches

    def _load_page_json(self, registry: Registry) -> dict[str, Any]:
        """Return the JSON of `sprompts status` without the database URL and class names, plus page data."""
        body = self._get_caches().report.get_value().to_json()
        del body["registry"]
        for session in body["sessions"]:
            session["classes"] = len(session["classes"])
        body["buffer"]["limit"] = int(self._settings.max_buffer_bytes)
        body["topic_prefix"] = self._settings.topic_prefix
        with registry.read() as db:
            body["timeline"] = [
                session.to_json() for session in list_latest_sessions(db, MAX_TIMELINE_SESSIONS)
            ]
            body["events"] = list_latest_events(db, MAX_EVENTS)
        body["now"] = time.time()
        return body


def _load_traffic_json(registry: Registry, bucket_seconds: int) -> dict[str, Any]:
    with registry.read() as db:
        return load_traffic_series(db, bucket_seconds).to_json()
