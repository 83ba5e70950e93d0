"""Fixtures for tests of the HTTP server that need no daemon."""

import numpy as np
import pytest
from safetensors.numpy import save

from sprompts.core.gate_decision import GateDecision
from sprompts.core.identity import ModelIdentity
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.daemon.http.server import HttpServer
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.admission import admit_session


@pytest.fixture
def registry(tmp_path):
    with Registry(Settings(home=tmp_path).get_registry_url()) as registry:
        yield registry


@pytest.fixture
def start_server(registry, tmp_path):
    """Starts an HttpServer on a free loopback port, and closes it after the test."""
    servers = []

    def start(*, unready_reason=None, attach_registry=True, http="127.0.0.1:0", **overrides):
        settings = Settings(home=tmp_path, http=http, **overrides)
        server = HttpServer(settings, lambda: unready_reason, ProcessMetrics())
        servers.append(server)
        if attach_registry:
            server.attach_registry(registry)
        return server

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def markup():
    """A name that a browser would execute if the page treated it as HTML."""
    return "<img src=x onerror=alert(1)></title><b>\"'&amp;"


@pytest.fixture
def add_session(registry, markup):
    """Adds a session whose three centroids lie around `center`, on a tilted plane in 16 dimensions."""
    plane = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 2)))[0].T
    identity = ModelIdentity(method="one-pass", backbone=markup, weights_digest="0")

    def add(domain, center=(0, 0), outcome="passed", reason=None):
        centroids = (np.array([[0, 0], [0.25, 0], [0, 0.25]]) + center) @ plane
        tensors = {
            "territory.8.centroids": centroids.astype(np.float16),
            "territory.8.members": np.array([5, 10, 25]),
        }
        session = Session(domain, ("a", "b"), 40, SessionDetails(40), save(tensors))
        decision = GateDecision(outcome, reason)
        with registry.write() as db:
            return admit_session(db, session, identity, parent_id=None, fresh=True, decision=decision)

    return add
