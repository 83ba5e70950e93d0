"""The projection of routing centroids for the status page."""

import numpy as np
import pytest

from sprompts.daemon.http import centroid_map
from sprompts.daemon.http.centroid_map import CentroidMapBuilder
from sprompts.daemon.learn.training import learn_session
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.settings import Settings
from sprompts.storage.sessions.queries import load_sessions
from sprompts.storage.sessions.revisions import roll_back_sessions


def test_map_preserves_distances_and_loads_each_session_once(registry, add_session, monkeypatch):
    loaded_ids = []

    def record_and_load(registry, session_ids):
        loaded_ids.extend(session_ids)
        return load_sessions(registry, session_ids)

    monkeypatch.setattr(centroid_map, "load_sessions", record_and_load)
    builder = CentroidMapBuilder(registry)
    assert builder.get_current_map().to_json() == {"revision": 0, "kept": None, "sessions": []}
    for domain, center in {"a": (0, 0), "b": (3, 0), "c": (0, 4)}.items():
        add_session(domain, center)
        current_map = builder.get_current_map()
    a, b, c = (np.array(session.points[0][:2]) for session in current_map.sessions)
    distances = np.linalg.norm([a - b, a - c, b - c], axis=1)
    assert (5 * distances / distances[2]).tolist() == pytest.approx([3, 4, 5], abs=0.01)
    assert current_map.explained_variance == pytest.approx(1, abs=1e-3)
    assert builder.get_current_map() is current_map
    assert loaded_ids == [1, 2, 3]
    roll_back_sessions(registry)
    assert [session.domain for session in builder.get_current_map().sessions] == ["a", "b"]


def test_map_separates_trained_sessions(registry, tmp_path, tiny_clip, make_samples):
    model = open_model(Settings(home=tmp_path, backbone=tiny_clip), registry)
    for domain_index in range(2):
        learn_session(registry, model, f"d{domain_index}", make_samples(domain_index, 12))
    sessions = CentroidMapBuilder(registry).get_current_map().to_json()["sessions"]
    first, second = (np.array(session["points"]) for session in sessions)
    assert first[:, 2].sum() == second[:, 2].sum() == 24
    assert first[:, 0].max() < second[:, 0].min() or second[:, 0].max() < first[:, 0].min()
