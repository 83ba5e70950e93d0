"""The monitoring tables, driven through the monitor's detection step as the daemon drives them."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from sqlalchemy import func, select, update

from sprompts.daemon.monitor import detection
from sprompts.protocol.predictions import PredictionSummary, hash_request_id
from sprompts.protocol.topic_info import TopicInfo
from sprompts.storage import schema
from sprompts.storage.monitoring.accuracy import MAX_LABELED_PREDICTIONS, find_stale_session
from sprompts.storage.monitoring.counts import load_traffic_series
from sprompts.storage.monitoring.join import FeedbackRow
from sprompts.storage.monitoring.live_metrics import load_live_metrics
from sprompts.storage.monitoring.recording import (
    ConsumedRecords,
    FeedbackRecord,
    PredictionRecord,
    store_feedback,
)
from sprompts.storage.monitoring.retention import delete_session_data, prune_expired_data
from sprompts.storage.offsets import get_next_offsets, register_topic
from sprompts.storage.outbox import get_unpublished_events
from sprompts.storage.sessions.deletion import delete_session

TOPICS = {name: TopicInfo(name, "topic-id", 2) for name in ("predictions", "feedback")}


class MonitorDriver:
    """Simulates the two topics and their consumers. Each message is 1 ms later than the previous one."""

    def __init__(self, registry):
        self.registry = registry
        self.max_rows = 10**6
        self.now_ms = int(1000 * time.time())
        self._end_offsets = Counter()
        for topic in TOPICS.values():
            register_topic(registry, topic)

    def _append_message(self, topic_name, partition):
        """Return the offset and the timestamp of a new message."""
        self._end_offsets[topic_name, partition] += 1
        self.now_ms += 1
        return self._end_offsets[topic_name, partition] - 1, self.now_ms

    def produce_prediction(self, request_id, label="a", session_id=1, novel=False, distance=1.0, partition=0):
        offset, sent_ms = self._append_message("predictions", partition)
        prediction = PredictionSummary(hash_request_id(request_id), session_id, label, distance, novel)
        return PredictionRecord(partition, offset, sent_ms, prediction)

    def produce_feedback(self, request_id, label):
        offset, sent_ms = self._append_message("feedback", 0)
        return FeedbackRecord(0, offset, FeedbackRow(hash_request_id(request_id), sent_ms, label))

    def consume_records(self, topic_name, records):
        next_offsets = {records[-1].partition: records[-1].offset + 1}
        consumed = ConsumedRecords(TOPICS[topic_name], records, next_offsets)
        store = detection.process_predictions if topic_name == "predictions" else store_feedback
        store(self.registry, consumed, max_rows=self.max_rows)

    def send_predictions(self, request_ids, label="a", **fields):
        records = [self.produce_prediction(request_id, label, **fields) for request_id in request_ids]
        self.consume_records("predictions", records)

    def send_feedback(self, request_ids, label):
        self.consume_records(
            "feedback", [self.produce_feedback(request_id, label) for request_id in request_ids]
        )

    def get_metrics(self, session_id=1):
        """Evaluate every stale session, and return the metrics of `session_id` or None."""
        while (stale_id := find_stale_session(self.registry)) is not None:
            detection.update_accuracy(self.registry, stale_id)
        with self.registry.read() as db:
            return load_live_metrics(db, include_class_metrics=True).get(session_id)

    def get_counts(self, session_id=1):
        """Return the numbers of all, labeled and correct predictions, or None."""
        metrics = self.get_metrics(session_id)
        if metrics is None:
            return None
        return metrics.counts.prediction_count, metrics.counts.labeled_count, metrics.counts.correct_count

    def list_events(self, event_type):
        self.get_metrics()
        return [
            event for event in get_unpublished_events(self.registry).values() if event["type"] == event_type
        ]

    def count_rows(self, table):
        with self.registry.read() as db:
            return db.scalar(select(func.count()).select_from(table))

    def get_prediction_offsets(self):
        with self.registry.read() as db:
            return get_next_offsets(db, TOPICS["predictions"])


@pytest.fixture
def monitor(registry, add_active_session):
    add_active_session("day")
    add_active_session("night")
    return MonitorDriver(registry)


@pytest.fixture
def inject_after(monkeypatch):
    """Makes `action` run after each of the next `count` outer calls of a function in `detection`."""

    def install(function_name, action, count=1):
        function = getattr(detection, function_name)
        remaining_count = count

        def call_and_inject(argument):
            nonlocal remaining_count
            result = function(argument)
            if remaining_count:
                remaining_count -= 1
                with monkeypatch.context() as patch:
                    patch.setattr(detection, function_name, function)
                    action()
            return result

        monkeypatch.setattr(detection, function_name, call_and_inject)

    return install


def test_metrics_match_a_known_confusion_matrix(monitor):
    monitor.send_feedback([0, 1, 2], " A ")  # Before their predictions.
    monitor.send_predictions(range(6), "a")
    monitor.send_predictions(range(6, 10), "b")
    monitor.send_predictions(["other"], session_id=2)
    monitor.send_feedback(["3", 6.0, 7], "B")
    monitor.send_feedback([8], 'Dent "é\\')
    metrics = monitor.get_metrics().to_json()
    assert monitor.get_counts() == (10, 7, 5)
    assert metrics["window"] == 7
    assert metrics["accuracy"] == pytest.approx(5 / 7)
    assert metrics["precision"] == pytest.approx((3 / 4 + 2 / 3) / 2)
    assert metrics["recall"] == pytest.approx((1 + 2 / 3 + 0) / 3)
    assert metrics["classes"][0] == {"label": 'Dent "é\\', "precision": None, "recall": 0, "judged": 1}
    cells = {(cell["truth"], cell["label"]): cell["count"] for cell in metrics["confusion"]}
    assert cells == {("a", "a"): 3, ("b", "a"): 1, ("b", "b"): 2, ('Dent "é\\', "b"): 1}
    assert " ".join(metrics) == (
        "answers novel judged right window accuracy precision recall novel_share drifting novelty updated "
        "classes confusion"
    )
    assert monitor.get_counts(2) == (1, 0, 0)
    assert monitor.get_metrics(2).accuracy is None
    with monitor.registry.read() as db:
        for bucket_seconds, bucket_count in ((60, 60), (3600, 168)):
            domains = load_traffic_series(db, bucket_seconds).to_json()["domains"]
            totals = {name: sum(counts) for name, counts in domains["day"].items()}
            assert totals == {"answers": 10, "novel": 0, "judged": 7, "right": 5}
            assert len(domains["night"]["answers"]) == bucket_count


@pytest.mark.parametrize("seed", range(2))
def test_metrics_are_independent_of_order_duplicates_and_redelivery(monitor, seed):
    rng = random.Random(seed)
    labels = {request_id: rng.choice("ab") for request_id in range(40)}
    request_ids = [*labels] * 2
    rng.shuffle(request_ids)
    prediction_records = [
        monitor.produce_prediction(request_id, labels[request_id], distance=1 + rng.random() / 1e4)
        for request_id in request_ids
    ]
    feedback = [(rng.randrange(50), rng.choice("abc")) for _ in range(90)]
    true_labels = {request_id: label for request_id, label in feedback if request_id in labels}
    feedback_records = [monitor.produce_feedback(request_id, label) for request_id, label in feedback]
    # Feedback arrives on several partitions, so it is consumed in any order of its timestamps.
    rng.shuffle(feedback_records)
    records = {
        "predictions": prediction_records,
        "feedback": [record._replace(offset=offset) for offset, record in enumerate(feedback_records)],
    }
    positions = Counter()
    while unfinished_topics := [topic for topic in records if positions[topic] < len(records[topic])]:
        topic = rng.choice(unfinished_topics)
        end = positions[topic] + rng.randint(1, 20)
        monitor.consume_records(topic, records[topic][rng.randint(0, positions[topic]) : end])
        positions[topic] = end
    correct_count = sum(labels[request_id] == label for request_id, label in true_labels.items())
    assert monitor.get_counts() == (40, len(true_labels), correct_count)
    assert monitor.get_metrics().accuracy == pytest.approx(correct_count / len(true_labels))


def test_reused_request_id_needs_new_feedback(monitor):
    monitor.send_predictions([1], "a")
    monitor.send_feedback([1], "a")
    monitor.send_predictions([1], "b", distance=2.0)
    assert monitor.get_counts() == (2, 1, 1)
    monitor.send_feedback([1], "b")
    assert monitor.get_counts() == (2, 2, 2)


def test_feedback_for_a_reused_id_labels_only_the_preceding_prediction(monitor):
    first = monitor.produce_prediction(1, "a")
    second = monitor.produce_prediction(1, "b", session_id=2)
    monitor.consume_records("predictions", [first])
    monitor.send_feedback([1], "b")
    assert monitor.get_counts() == (1, 1, 0)
    monitor.consume_records("predictions", [second])
    assert (monitor.get_counts(1), monitor.get_counts(2)) == ((1, 0, 0), (1, 1, 1))
    assert (monitor.get_metrics(1).accuracy, monitor.get_metrics(2).accuracy) == (None, 1)


def test_each_use_of_an_id_keeps_its_feedback_while_predictions_lag(monitor):
    chunkings = itertools.product(range(2), (1, 3), (1, 6))
    for request_id, (early_count, prediction_chunk_size, feedback_chunk_size) in enumerate(chunkings):
        predictions = []
        feedback = []
        for label in "abc":
            predictions.append(monitor.produce_prediction(request_id, label))
            feedback += [monitor.produce_feedback(request_id, text) for text in ("typo", label)]
        for topic_name, records, chunk_size in [
            ("predictions", predictions[:early_count], 1),
            ("feedback", feedback, feedback_chunk_size),
            ("predictions", predictions[early_count:], prediction_chunk_size),
        ]:
            for chunk in itertools.batched(records, chunk_size, strict=False):
                monitor.consume_records(topic_name, chunk)
        assert monitor.get_counts() == (3 * request_id + 3,) * 3
    assert (monitor.get_metrics().window_size, monitor.get_metrics().accuracy) == (24, 1)


def test_monitoring_continues_after_the_clock_is_set_back(monitor, monkeypatch):
    monitor.now_ms -= 2000
    monitor.send_predictions(range(400))
    monitor.send_feedback(range(399), "a")
    monitor.send_feedback([399], "typo")
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() - 86_400)
    monitor.now_ms -= 86_400_000
    monitor.send_feedback([399], "a")
    monitor.send_predictions(range(400, 500))
    monitor.send_feedback(range(400, 500), "b")
    assert monitor.get_counts() == (500, 500, 400)
    assert [(event["before"], event["accuracy"]) for event in monitor.list_events("drift.detected")] == [
        (1, 0)
    ]
    with monitor.registry.read() as db:
        assert sum(load_traffic_series(db, 60).to_json()["domains"]["day"]["answers"]) == 100


def test_predictions_of_other_registries_are_ignored_and_zero_shot_ones_count(monitor):
    monitor.send_predictions([1], session_id=9)
    monitor.send_predictions([2], session_id=0)
    monitor.send_feedback([1, 2], "a")
    monitor.now_ms -= 60_000
    monitor.send_predictions([3])
    assert [monitor.get_counts(session_id) for session_id in (9, 1, 0)] == [None, None, (1, 1, 1)]


def test_retention_by_row_count_and_by_age(monitor):
    monitor.max_rows = 10
    monitor.send_predictions(range(25))
    monitor.send_feedback([14, 15], "a")
    monitor.send_feedback(range(100, 130), "a")
    assert monitor.get_counts() == (25, 1, 1)
    assert monitor.count_rows(schema.predictions) == monitor.count_rows(schema.pending_feedback) == 10
    assert not prune_expired_data(monitor.registry, max_age_hours=1, max_rows=10)
    with monitor.registry.write() as db:
        for table in (schema.predictions, schema.pending_feedback):
            db.execute(update(table).values(stored_at=table.c.stored_at - 3602))
        db.execute(update(schema.traffic).values(bucket_start=schema.traffic.c.bucket_start - 7200))
    monitor.send_predictions(["recent"])
    assert prune_expired_data(monitor.registry, max_age_hours=1, max_rows=10)
    assert monitor.count_rows(schema.predictions) == 1
    assert monitor.count_rows(schema.pending_feedback) == 0
    assert monitor.count_rows(schema.traffic) == 3
    assert monitor.get_metrics().accuracy == 1


def test_drift_is_raised_once_per_decline_and_labeled_predictions_are_bounded(monitor):
    def send_labeled(first_id, count, true_label):
        monitor.send_predictions(range(first_id, first_id + count))
        monitor.send_feedback(range(first_id, first_id + count), true_label)
        return len(monitor.list_events("drift.detected")), monitor.get_metrics().has_drift_alarm

    assert send_labeled(0, 4200, "a") == (0, False)
    assert send_labeled(5000, 50, "b") == send_labeled(6000, 300, "b") == (1, True)
    assert send_labeled(7000, 300, "a") == send_labeled(8000, 10, "a") == (1, False)
    assert send_labeled(9000, 50, "b") == (2, True)
    event = monitor.list_events("drift.detected")[0]
    assert (event["session"], event["domain"], event["before"], event["accuracy"]) == (1, "day", 1, 0)
    assert monitor.count_rows(schema.labeled_predictions) == MAX_LABELED_PREDICTIONS


def test_feedback_sorted_by_correctness_raises_no_drift(monitor):
    monitor.send_predictions(range(1000))
    monitor.send_feedback([request_id for request_id in range(1000) if request_id % 4], "a")
    monitor.get_metrics()
    monitor.send_feedback(range(0, 1000, 4), "b")
    assert monitor.get_metrics().accuracy == 0.75
    assert not monitor.list_events("drift.detected")


def test_novelty_is_raised_once_across_transactions_and_redelivery(monitor):
    monitor.send_predictions(range(160))
    for first_id in range(200, 400, 25):
        records = [monitor.produce_prediction(first_id + index, novel=True) for index in range(25)]
        monitor.consume_records("predictions", records)
        monitor.consume_records("predictions", records)
    [event] = monitor.list_events("novelty.detected")
    assert (event["session"], event["domain"], event["share"], event["answers"]) == (1, "day", 1, 64)
    assert monitor.get_metrics().has_novelty_alarm
    assert monitor.get_metrics().counts.novel_count == 200
    monitor.send_predictions(range(1000, 1500))
    assert not monitor.get_metrics().has_novelty_alarm


def test_each_replacement_session_raises_its_own_alarms(monitor, add_active_session):
    request_ids = itertools.count()

    def send_labeled(session_id, count, *, is_novel):
        ids = list(itertools.islice(request_ids, count))
        monitor.send_predictions(ids, session_id=session_id, novel=is_novel)
        monitor.send_feedback(ids, "b" if is_novel else "a")

    for session_id in (1, 3, 4):
        send_labeled(session_id, 160, is_novel=False)
        send_labeled(session_id, 100, is_novel=True)
        add_active_session("day")
    for event_type in ("novelty.detected", "drift.detected"):
        assert sorted(event["session"] for event in monitor.list_events(event_type)) == [1, 3, 4]


def test_alarm_of_a_replaced_session_suppresses_no_other(monitor, add_active_session):
    add_active_session("day")
    monitor.send_predictions(range(100), session_id=1, novel=True)
    monitor.send_predictions(range(100, 200), session_id=3, novel=True)
    assert [event["session"] for event in monitor.list_events("novelty.detected")] == [1, 3]


def test_suppressed_novelty_is_reported_if_it_continues_in_the_next_revision(monitor, add_active_session):
    monitor.send_predictions(range(100), session_id=1, novel=True)
    monitor.send_predictions(range(100, 200), session_id=2, novel=True)
    assert [event["session"] for event in monitor.list_events("novelty.detected")] == [1]
    add_active_session("day")
    monitor.send_predictions(range(200, 400), session_id=2, novel=True)
    assert [event["session"] for event in monitor.list_events("novelty.detected")] == [1, 2]


@pytest.mark.parametrize("is_alarmed", [False, True])
def test_suppression_stored_by_schema_0003_ends(monitor, is_alarmed):
    monitor.send_predictions([0])
    cusum_state = {"score": 0.0, "count": 0, "novel": 0, "expected": 0.0}
    session_state = {**cusum_state, "score": 26.0 * is_alarmed, "alarmed": is_alarmed, "share": 0.5}
    session_state |= {"learned": 0.1, "usual": 0.12, "weight": 500, "doubted": 0, "doubted_novel": 0}
    with monitor.registry.write() as db:
        db.execute(update(schema.monitor_state).values(novelty_state={**cusum_state, "quiet": 2000}))
        db.execute(update(schema.session_metrics).values(novelty_state=session_state))
    monitor.send_predictions(range(1, 200), novel=True)
    assert [event["session"] for event in monitor.list_events("novelty.detected")] == [1]


def test_deleting_session_data_leaves_no_rows(monitor):
    monitor.send_predictions([1])
    monitor.send_feedback([1], "a")
    with monitor.registry.write() as db:
        delete_session_data(db, [1])
    tables = (schema.predictions, schema.labeled_predictions, schema.traffic, schema.session_metrics)
    assert [monitor.count_rows(table) for table in tables] == [0] * 4


def test_novelty_detection_is_repeated_after_another_monitor_commits(monitor, inject_after):
    # The alarm needs 64 novel predictions, so it is raised only if neither monitor's update is lost.
    inject_after("detect_novelty", lambda: monitor.send_predictions(range(100, 132), novel=True, partition=1))
    monitor.send_predictions(range(32), novel=True)
    [event] = monitor.list_events("novelty.detected")
    assert event["answers"] == 64
    assert monitor.get_counts() == (64, 0, 0)
    assert monitor.get_prediction_offsets() == {0: 32, 1: 32}


def test_monitor_detects_under_the_lock_after_repeated_conflicts(monitor, inject_after):
    other_ids = iter(range(100, 200))
    inject_after(
        "detect_novelty",
        lambda: monitor.send_predictions([next(other_ids)], partition=1),
        count=detection.MAX_OPTIMISTIC_ATTEMPTS,
    )
    monitor.send_predictions(range(10))
    assert monitor.get_counts() == (10 + detection.MAX_OPTIMISTIC_ATTEMPTS, 0, 0)
    assert monitor.get_prediction_offsets() == {0: 10, 1: detection.MAX_OPTIMISTIC_ATTEMPTS}


def test_concurrent_monitors_lose_no_update(monitor):
    def consume_partition(records):
        for start in range(0, len(records), 2):
            monitor.consume_records("predictions", records[start : start + 2])

    partitions = [
        [
            monitor.produce_prediction(f"{partition}-{index}", novel=True, partition=partition)
            for index in range(32)
        ]
        for partition in (0, 1)
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(consume_partition, partitions * 2))  # Each partition twice, as during a rebalance.
    assert monitor.get_counts() == (64, 0, 0)
    assert [event["answers"] for event in monitor.list_events("novelty.detected")] == [64]


def test_feedback_stored_during_novelty_detection_is_joined(monitor, inject_after):
    monitor.send_predictions(["reused"], "a")
    inject_after("detect_novelty", lambda: monitor.send_feedback(["reused", "new"], "b"))
    monitor.send_predictions(["reused", "new"], "b")
    # The feedback for the reused id moves to the second prediction, which preceded it.
    assert monitor.get_counts() == (3, 2, 2)
    assert monitor.count_rows(schema.pending_feedback) == 0


def test_session_deleted_during_novelty_detection_gets_no_rows(monitor, inject_after):
    inject_after("detect_novelty", lambda: delete_session(monitor.registry, 1))
    monitor.send_predictions(range(5))
    assert monitor.count_rows(schema.predictions) == monitor.count_rows(schema.session_metrics) == 0
    assert monitor.get_prediction_offsets()[0] == 5


def test_failed_commit_stores_neither_results_nor_offsets(monitor, monkeypatch):
    open_transaction = detection.open_monitoring_transaction

    @contextmanager
    def fail_before_commit(registry):
        with open_transaction(registry) as db:
            yield db
            raise RuntimeError("injected failure")

    monkeypatch.setattr(detection, "open_monitoring_transaction", fail_before_commit)
    with pytest.raises(RuntimeError, match="injected failure"):
        monitor.send_predictions(range(64), novel=True)
    assert monitor.get_counts() is None
    assert not monitor.list_events("novelty.detected")
    assert monitor.get_prediction_offsets()[0] is None


def test_feedback_stored_during_accuracy_evaluation_is_evaluated_next(monitor, inject_after):
    monitor.send_predictions(range(4))
    monitor.send_feedback(range(4), "b")
    # A correction from one wrong label to another changes no count.
    inject_after("evaluate_accuracy", lambda: monitor.send_feedback([0], "c"))
    detection.update_accuracy(monitor.registry, 1)
    assert find_stale_session(monitor.registry) == 1
    assert {cell["truth"] for cell in monitor.get_metrics().to_json()["confusion"]} == {"b", "c"}


def test_concurrent_accuracy_evaluations_raise_one_drift_event(monitor, inject_after):
    monitor.send_predictions(range(400))
    monitor.send_feedback(range(300), "a")
    monitor.send_feedback(range(300, 400), "b")
    inject_after("evaluate_accuracy", lambda: detection.update_accuracy(monitor.registry, 1))
    assert detection.update_accuracy(monitor.registry, 1) == []
    assert len(monitor.list_events("drift.detected")) == 1
    assert monitor.get_metrics().has_drift_alarm


def test_anomaly_is_correct_for_every_class_but_the_normal_one(registry, monitor):
    with registry.write() as db:
        db.execute(update(schema.sessions).where(schema.sessions.c.id == 1).values(details={"normal": "a"}))
    monitor.send_feedback([0, 1], "dent")  # Before their predictions.
    monitor.send_predictions(range(4), "anomaly")
    monitor.send_predictions([4, 5], "a")
    monitor.send_feedback([2, 3, 4], "dent")
    monitor.send_feedback([3, 5], "A")  # Corrects the feedback for 3.
    monitor.send_predictions([6], "anomaly", session_id=2)
    monitor.send_feedback([6], "dent")
    assert (monitor.get_counts(1), monitor.get_counts(2)) == ((6, 6, 4), (1, 1, 0))
    metrics = monitor.get_metrics()
    assert metrics.accuracy == pytest.approx(4 / 6)
    assert [tuple(entry.values()) for entry in metrics.class_metrics["classes"]] == [
        ("a", 0.5, 0.5, 2),
        ("anomaly", 0.75, None, 0),
        ("dent", None, 0.75, 4),
    ]
    assert {"truth": "dent", "label": "anomaly", "count": 3} in metrics.class_metrics["confusion"]


def test_class_of_another_domain_is_scored_like_any_other(monitor):
    monitor.send_predictions([0, 1], "Fox")
    monitor.send_feedback([0], "fox")
    monitor.send_feedback([1], "a")
    assert monitor.get_counts() == (2, 2, 1)
    fox_metrics, _ = monitor.get_metrics().class_metrics["classes"]
    assert fox_metrics == {"label": "Fox", "precision": 0.5, "recall": 1, "judged": 1}
