"""The gate's decisions on good and bad batches, with real models and a real registry."""

import random
from dataclasses import replace

import pytest

from sprompts.core.gate_decision import GateDecision
from sprompts.core.options import Options
from sprompts.core.session import Sample
from sprompts.daemon.demo.environment import TemporaryEnvironment
from sprompts.daemon.learn.training import learn_session
from sprompts.data.labeled_files import DomainFiles, LabeledFile
from sprompts.gate import checks
from sprompts.model import Model
from sprompts.storage.batches.approval import approve_session
from sprompts.storage.batches.samples import StoredSamples
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.queries import get_session
from sprompts.storage.sessions.revisions import get_current_revision

CLASSES = ("a", "b", "c")


@pytest.fixture(scope="module", params=["one-pass", "s-iprompts"])
def model(request, tiny_clip):
    return Model(Options(request.param, tiny_clip, "cpu"))


@pytest.fixture(scope="module")
def template_registry_path(model, make_samples, tmp_path_factory):
    """The SQLite file of a registry with an active session for the domain `day`."""
    path = tmp_path_factory.mktemp("gate") / "registry.db"
    with Registry(f"sqlite:///{path}") as registry:
        learn_session(registry, model, "day", make_samples(0, 12, CLASSES))
        assert get_current_revision(registry).session_ids == (1,)
    return path


@pytest.fixture
def train_batch(model, template_registry_path, tmp_path):
    """A function that trains a session in a copy of the template registry, and returns its `SessionInfo`."""
    path = template_registry_path.copy_into(tmp_path)
    with Registry(f"sqlite:///{path}") as registry:

        def train_and_get_session(domain, samples, **options):
            previous_revision = get_current_revision(registry)
            session = get_session(registry, learn_session(registry, model, domain, samples, **options))
            assert (get_current_revision(registry) == previous_revision) == (session.status == "rejected")
            return session

        yield train_and_get_session


def shuffle_labels(samples):
    labels = random.Random(0).sample([sample.label for sample in samples], len(samples))
    return [Sample(sample.image, label) for sample, label in zip(samples, labels, strict=True)]


def test_shuffled_labels_are_rejected(train_batch, make_samples):
    assert (
        "no better than chance" in train_batch("night", shuffle_labels(make_samples(1, 12, CLASSES))).reason
    )
    assert train_batch("day", shuffle_labels(make_samples(0, 12, CLASSES, seed=1))).status == "rejected"


def test_swapped_labels_are_rejected_unless_the_batch_is_fresh(train_batch, make_samples):
    swapped_samples = make_samples(0, 12, ("b", "a", "c"), seed=1)
    session = train_batch("day", swapped_samples)
    assert "contradict the domain's session" in session.reason
    assert session.details["gate"]["recall_in_service"] == {"a": 0, "b": 0, "c": 1}
    assert train_batch("day", swapped_samples, fresh=True).status == "active"


@pytest.mark.parametrize(("classes", "expected_reason"), [("bac", "labels contradict"), ("xyz", "lacks")])
def test_a_mislabeled_copy_under_a_new_name_is_rejected(train_batch, make_samples, classes, expected_reason):
    reason = train_batch("copy", make_samples(0, 12, classes, seed=1)).reason
    assert "of the requests of 'day'" in reason
    assert expected_reason in reason


def test_late_samples_a_duplicate_domain_and_a_domain_with_other_classes_pass(train_batch, make_samples):
    continued_session = train_batch("day", make_samples(0, 10, seed=1))
    assert continued_session.status == "active"
    assert continued_session.details["gate"]["record"]["a"][1] == 22
    duplicate_session = train_batch("duplicate", make_samples(0, 12, ("A", "B", "C"), seed=2))
    assert duplicate_session.status == "active"
    assert list(duplicate_session.details["gate"]["takes"]) == ["day"]
    assert train_batch("night", make_samples(1, 12, "xy")).status == "active"


def test_a_majority_class_classifier_is_rejected_despite_99_percent_accuracy(
    train_batch, model, make_samples, monkeypatch
):
    monkeypatch.setattr(model.method, "options", replace(model.options, epochs=1))
    normal_samples = make_samples(1, 200, ["ok"])
    mislabeled_samples = [Sample(sample.image, "defect") for sample in normal_samples[:2]]
    session = train_batch("line", [*normal_samples[2:], *mislabeled_samples])
    assert "no better than chance" in session.reason
    assert "recall 0% for 'defect'" in session.reason


@pytest.mark.parametrize("model", ["one-pass"], indirect=True)
class TestOnePass:
    def test_detected_rare_defects_and_small_batches_pass(self, train_batch, make_samples):
        assert train_batch("line", make_samples(1, 198, ("ok", "defect"))[:200]).status == "active"
        assert train_batch("small", make_samples(2, 5)).status == "active"
        assert train_batch("day", make_samples(0, 1, seed=1)).status == "active"

    def test_a_fresh_session_that_is_clearly_worse_is_rejected(
        self, train_batch, model, make_samples, monkeypatch
    ):
        train_session = model.train_session

        def train_without_class_c(*args, **kwargs):
            session = train_session(*args, **kwargs)
            rows = [
                row._replace(candidate_label=row.candidate_label.replace("c", "a"))
                for row in session.validation_rows
            ]
            return replace(session, validation_rows=rows)

        monkeypatch.setattr(model, "train_session", train_without_class_c)
        reason = train_batch("day", make_samples(0, 12, CLASSES, seed=1), fresh=True).reason
        assert "clearly worse than the active sessions: balanced accuracy 67% against 100%" in reason

    def test_the_gate_classifies_no_image_of_a_good_batch(
        self, train_batch, model, make_samples, monkeypatch
    ):
        monkeypatch.setattr(model, "build_snapshot", None)
        monkeypatch.setattr(model, "predict", None)
        assert train_batch("night", make_samples(1, 12, CLASSES)).status == "active"
        assert train_batch("day", make_samples(0, 12, CLASSES, seed=1)).status == "active"

    def test_the_gate_classifies_with_its_own_snapshot(self, train_batch, model, make_samples, monkeypatch):
        active_snapshot = model.snapshot
        predict = model.predict
        snapshots = []

        def record_snapshot(images, *, snapshot):
            snapshots.append(snapshot)
            return predict(images, snapshot=snapshot)

        monkeypatch.setattr(model, "predict", record_snapshot)
        assert train_batch("copy", make_samples(0, 12, "bac", seed=1)).status == "rejected"
        assert {tuple(snapshot.sessions) for snapshot in snapshots} == {(1,)}
        assert model.snapshot is active_snapshot

    def test_the_daemon_continues_after_a_rejection_and_serves_the_session_once_approved(
        self, harness, model, make_samples
    ):
        def send_samples(domain, samples):
            for sample in samples:
                harness.produce("train", sample.image, domain=domain, label=sample.label)
            harness.produce("train", {"domain": domain, "complete": True, "count": len(samples)})
            harness.flush()

        with harness.create_daemon(Model(model.options)):
            send_samples("night", shuffle_labels(make_samples(1, 12, CLASSES)))
            event = harness.wait_for_event("session.rejected")
            assert "no better than chance" in event["reason"]
            send_samples("day", make_samples(0))
            night_image = make_samples(1)[0].image
            assert harness.request_predictions([night_image])[0]["domain"] == "day"
            assert len(StoredSamples(harness.registry, event["batch"])) == 36
            approve_session(harness.registry, event["session"])
            harness.wait_until(lambda: harness.request_predictions([night_image])[0]["domain"] == "night")


@pytest.mark.parametrize(("epochs", "expected_status"), [(1, "rejected"), (30, "active")])
def test_an_undertrained_classifier_is_rejected(tiny_clip, make_samples, tmp_path, epochs, expected_status):
    model = Model(Options("s-liprompts", tiny_clip, "cpu", epochs=epochs, learning_rate=0.0005))
    with Registry(f"sqlite:///{tmp_path / 'registry.db'}") as registry:
        session_id = learn_session(registry, model, "day", make_samples(1, 12))
        assert get_session(registry, session_id).status == expected_status


def test_the_daemon_holds_a_session_when_activation_is_manual(harness, stub_model):
    with harness.create_daemon(stub_model, ["ingest", "learn"], activation="manual"):
        harness.send_batch("night", complete=True)
        assert harness.wait_for_event("session.held")["samples"] == 20
    assert harness.list_active_sessions() == []
    assert [batch.status for batch in harness.list_batches()] == ["held"]


def test_the_demo_warns_of_a_rejection_and_continues(harness, stub_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(
        checks, "evaluate_gate", lambda evidence, manual: GateDecision("rejected", "injected")
    )
    files = [LabeledFile(tmp_path / f"{index}.png", "ab"[index % 2], str(index)) for index in range(12)]
    for width, file in enumerate(files, start=1):
        file.path.write_bytes(harness.create_png(width))
    with harness.create_daemon(stub_model, ["ingest", "learn"]):
        environment = TemporaryEnvironment(harness.build_settings(), harness.registry, [])
        environment.train_domain(DomainFiles("day", files, []), lambda *_: None)
    assert [session.domain for session in harness.list_active_sessions()] == ["day"]
    assert "The gate rejected day: injected." in caplog.text
