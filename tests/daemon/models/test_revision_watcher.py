"""What is served when a session of the current revision cannot be loaded."""

import zlib

import pytest
from safetensors.torch import load, save
from sqlalchemy import delete, select, update

from sprompts.core import tensor_keys
from sprompts.core.prediction import Prediction
from sprompts.core.session import Sample
from sprompts.daemon.learn.training import learn_session
from sprompts.daemon.messages import Failure
from sprompts.daemon.models import revision_watcher
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.models.revision_watcher import RevisionWatcher
from sprompts.daemon.operations.offline import predict_files
from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.daemon.settings import Settings
from sprompts.errors import CorruptSessionError, NoSessionError
from sprompts.storage.registry import Registry
from sprompts.storage.schema import sessions, tensors
from sprompts.storage.sessions.deletion import delete_session
from sprompts.storage.sessions.queries import CHECKSUMS_KEY, get_session
from sprompts.storage.sessions.revisions import roll_back_sessions

SAMPLES = [Sample(b"", "ab"[index % 2]) for index in range(20)]


def corrupt_session(registry, session_id, column="serving", content=b"x"):
    with registry.write() as db:
        db.execute(update(tensors).where(tensors.c.session_id == session_id).values({column: content}))


def store_invalid_head(registry, session_id):
    """Make the session's head NaN under a matching checksum, so that only the model can refuse it."""
    with registry.write() as db:
        weights = load(db.scalar(select(tensors.c.serving).where(tensors.c.session_id == session_id)))
        content = save(weights | {tensor_keys.HEAD_BIAS: weights[tensor_keys.HEAD_BIAS] * float("nan")})
        details = db.scalar(select(sessions.c.details).where(sessions.c.id == session_id))
        details[CHECKSUMS_KEY][0] = zlib.crc32(content)
        db.execute(update(sessions).where(sessions.c.id == session_id).values(details=details))
    corrupt_session(registry, session_id, content=content)


def raise_corrupt_session(registry, session_ids):
    raise CorruptSessionError(session_ids[0], "injected")


def get_health(harness, daemon):
    daemon._send_heartbeat()
    return get_status_report(harness.registry).health


def test_a_start_with_a_corrupt_session_serves_every_other_domain_and_revision(harness, trained_model):
    def request_prediction(domain):
        return harness.request_predictions([harness.create_png()], domain=domain)[0]

    registry = harness.registry
    corrupt_session(registry, 1)  # Every revision contains it.
    night_id = learn_session(registry, trained_model, "night", SAMPLES)
    with harness.create_daemon(trained_model, ["predict"]) as daemon:
        assert request_prediction("night")["session"] == night_id
        assert "Session 1 is corrupt (its bytes do not match" in request_prediction("DAY")["error"]
        health = get_health(harness, daemon)
        assert health.level == "warning"
        assert "The domain 'day' is not served: Session 1 is corrupt" in health.details[0]

        dusk_id = learn_session(registry, trained_model, "dusk", SAMPLES)
        roll_back_sessions(registry, night_id)
        delete_session(registry, night_id)
        harness.wait_until(lambda: list(trained_model.sessions) == [dusk_id])
        assert request_prediction("dusk")["session"] == dusk_id
        assert "error" in request_prediction("night")

        day_id = learn_session(registry, trained_model, "day", SAMPLES, fresh=True)
        harness.wait_until(lambda: request_prediction("day").get("session") == day_id)
        assert "corrupt" not in " ".join(get_health(harness, daemon).details)


def test_nothing_is_consumed_while_every_session_is_corrupt(harness, trained_model, monkeypatch):
    monkeypatch.setattr(revision_watcher, "CORRUPT_SESSION_RETRY_SECONDS", 0.1)
    # Zero-shot classes make a model ready without a session.
    monkeypatch.setattr(type(trained_model), "is_ready", True)
    corrupt_session(harness.registry, 1)
    harness.create_topics()
    harness.produce("requests", harness.create_png(), id="waiting")
    harness.flush()
    daemon = harness.create_daemon(trained_model, ["predict"])
    daemon.start()
    try:
        harness.wait_until(lambda: "Session 1 is corrupt" in daemon.get_unready_reason())
        health = get_health(harness, daemon)
        assert health.level == "bad"
        assert "No active session can be loaded" in health.details[1]
        assert harness.read_messages("predictions") == []
        corrupt_session(harness.registry, 1, content=b"tensors")  # A repair that adds no revision.
        assert harness.wait_for_messages("predictions", 1)[0]["session"] == 1
        assert daemon.get_unready_reason() is None

        monkeypatch.setattr(revision_watcher, "load_sessions", raise_corrupt_session)
        learn_session(harness.registry, trained_model, "day", SAMPLES)
        harness.wait_until(lambda: "Session 2 is corrupt" in (daemon.get_unready_reason() or ""))
    finally:
        daemon.stop()


@pytest.mark.parametrize(
    "statement",
    [delete(tensors).where(tensors.c.session_id == 3), "'{'", "'[]'"],
    ids=["missing tensors", "truncated details", "details of another type"],
)
def test_only_the_corrupt_session_is_dropped(harness, trained_model, statement):
    registry = harness.registry
    rolled_back_id = learn_session(registry, trained_model, "night", SAMPLES)
    learn_session(registry, trained_model, "Dusk", SAMPLES)
    roll_back_sessions(registry, rolled_back_id)
    with registry.write() as db:
        if isinstance(statement, str):
            db.exec_driver_sql(f"UPDATE sessions SET details = {statement} WHERE id = 3")
        else:
            db.execute(statement)
    watcher = RevisionWatcher(registry, trained_model)
    watcher.refresh()
    assert (trained_model.revision, list(trained_model.sessions)) == (4, [1])
    assert "The domain 'Dusk' is not served" in watcher.served_model.describe_corruption()


def test_a_failed_refresh_keeps_the_revision_and_is_retried(harness, trained_model, monkeypatch):
    watcher = RevisionWatcher(harness.registry, trained_model)
    watcher.refresh()
    learn_session(harness.registry, trained_model, "night", SAMPLES)
    with monkeypatch.context() as patch:
        patch.setattr(trained_model, "activate_sessions", lambda *_: bytes(1 << 60))
        with pytest.raises(MemoryError):
            watcher.refresh()
    assert watcher.revision == trained_model.revision == 1
    watcher.refresh()
    assert trained_model.revision == 2


def test_training_fails_if_the_parent_has_corrupt_statistics(harness, trained_model):
    corrupt_session(harness.registry, 1, "statistics")
    with pytest.raises(CorruptSessionError, match="Session 1"):
        learn_session(harness.registry, trained_model, "day", SAMPLES)


def test_offline_prediction_and_the_gate_skip_a_session_with_invalid_values(
    tmp_path, tiny_clip, make_samples
):
    settings = Settings(home=tmp_path, backbone=tiny_clip, precision="fp32", epochs=0)
    paths = [str(tmp_path / name) for name in ("red.png", "green.png")]
    for index, name in enumerate(("red.png", "green.png")):
        (tmp_path / name).write_bytes(make_samples(index, seed=1)[0].image)
    with Registry(settings.get_registry_url()) as registry:
        model = open_model(settings, registry)
        store_invalid_head(registry, learn_session(registry, model, "red", make_samples(0)))
        with pytest.raises(NoSessionError, match="Session 1 is corrupt"):
            list(predict_files(settings, paths))

        learn_session(registry, model, "green", make_samples(1))
        red_response, green_response = predict_files(settings, paths)
        assert isinstance(red_response, Failure)
        assert "The domain 'red' is not served: Session 1 is corrupt" in red_response.error
        assert (green_response.domain, green_response.label) == ("green", "a")

        # The new domain overlaps the corrupt one, so the gate tries to classify with that session.
        overlapping_id = learn_session(registry, model, "crimson", make_samples(0, seed=2))
        assert get_session(registry, overlapping_id).status == "active"
        assert isinstance(open_model(settings, registry).predict(paths[0], "crimson"), Prediction)
