"""A black-box run of the product: its commands as subprocesses, and confluent-kafka as the only client.

    python benchmarks/end_to_end.py DATA/pacs

It streams the domains' samples interleaved, sends requests during training, scores every test image, rolls
back the last session and restarts the daemon. It imports nothing from sprompts, and relies only on
docs/messages.md. The dataset's layout must be `<domain>/{train,test}/<class>/<image>`.
"""

import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, median
from typing import Any

from confluent_kafka import Consumer, Producer

type JsonObject = dict[str, Any]

SPROMPTS_COMMAND = (sys.executable, "-m", "sprompts")
MAX_COMPARED_IMAGES = 64
"""The number of test images whose predictions are compared across the rollback and the restart."""
MAX_REVISION_PROBES = 200


def get_domain(image_path: Path) -> str:
    return image_path.parts[-4]


def get_label(image_path: Path) -> str:
    return image_path.parts[-2]


class KafkaClient:
    """Produces to and consumes from the daemon's topics, under the default prefix."""

    def __init__(self, brokers: str) -> None:
        config = {"bootstrap.servers": brokers, "log_level": 0, "topic.metadata.refresh.interval.ms": 1000}
        consumer_config = config | {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 10}
        self._producer = Producer(config | {"linger.ms": 0})
        self._prediction_consumer = Consumer(consumer_config | {"group.id": uuid.uuid4().hex})
        self._event_consumer = Consumer(consumer_config | {"group.id": "events"})
        self._prediction_consumer.subscribe(["sprompts.predictions"])
        self._event_consumer.subscribe(["sprompts.events"])

    def send_samples(self, paths: Sequence[Path]) -> None:
        for path in paths:
            headers = {"domain": get_domain(path), "label": get_label(path)}
            self._producer.produce("sprompts.train", path.read_bytes(), headers=list(headers.items()))

    def send_marker(self, domain: str, sample_count: int) -> None:
        marker = {"domain": domain, "complete": True, "count": sample_count}
        self._producer.produce("sprompts.train", json.dumps(marker))

    def request_predictions(self, paths: Sequence[Path]) -> list[JsonObject]:
        """Send a request for each of `paths`, and return the responses in the same order."""
        request_ids = [uuid.uuid4().hex for _ in paths]
        for request_id, path in zip(request_ids, paths, strict=True):
            self._producer.produce("sprompts.requests", path.read_bytes(), headers={"id": request_id})
        responses: dict[str, JsonObject] = {}
        deadline = time.monotonic() + 120 + len(paths)
        while len(responses) < len(request_ids):
            if time.monotonic() > deadline:
                sys.exit(f"{len(request_ids) - len(responses)} requests received no response in time.")
            message = self._prediction_consumer.poll(0.5)
            if message and not message.error():
                response = json.loads(message.value() or b"")
                if response["id"] in request_ids:
                    responses[response["id"]] = response
        return [responses[request_id] for request_id in request_ids]

    def wait_for_revision(self, revision: int, probe_path: Path) -> None:
        """Send requests for `probe_path` until `revision` serves one."""
        for _ in range(MAX_REVISION_PROBES):
            [prediction] = self.request_predictions([probe_path])
            if prediction["revision"] == revision:
                return
        sys.exit(f"The daemon did not reach revision {revision}.")

    def count_new_activations(self) -> int:
        """Return the number of `session.activated` events since the last call. Exit if training failed."""
        messages = [message for message in self._event_consumer.consume(100, 0) if not message.error()]
        events = [json.loads(message.value() or b"") for message in messages]
        if failures := [event for event in events if event["type"] == "session.failed"]:
            sys.exit(f"Training failed: {failures}")
        return sum(event["type"] == "session.activated" for event in events)


@contextmanager
def run_server(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run `sprompts` with `arguments` during the `with` block, and then stop it with SIGTERM."""
    with subprocess.Popen([*SPROMPTS_COMMAND, *arguments], stdout=sys.stderr) as process:
        try:
            yield process
        finally:
            process.terminate()


def train_domains(client: KafkaClient, sample_counts: Mapping[str, int], probe_path: Path) -> list[float]:
    """Send the marker of each domain in `sample_counts`, and wait until all their sessions are active.

    Returns:
        The latency in seconds of each request for `probe_path`, which is sent once a second meanwhile.
    """
    for domain, sample_count in sample_counts.items():
        client.send_marker(domain, sample_count)
    latencies = []
    pending_count = len(sample_counts)
    while pending_count := pending_count - client.count_new_activations():
        start_time = time.monotonic()
        client.request_predictions([probe_path])
        latencies.append(time.monotonic() - start_time)
        time.sleep(1)
    return latencies


def compare_predictions(before: Sequence[JsonObject], after: Sequence[JsonObject]) -> dict[str, float]:
    """Return the number of predictions whose label or session changed, and the largest confidence change."""
    pairs = list(zip(before, after, strict=True))
    return {
        "predictions": sum(
            (old["label"], old["session"]) != (new["label"], new["session"]) for old, new in pairs
        ),
        "confidence": max(abs(old["confidence"] - new["confidence"]) for old, new in pairs),
    }


def run_benchmark(dataset_root: Path, home: str) -> JsonObject:
    train_paths = sorted(dataset_root.glob("*/train/*/*"))
    test_paths = sorted(dataset_root.glob("*/test/*/*"))
    random.Random(0).shuffle(train_paths)
    compared_paths = random.Random(0).sample(test_paths, min(MAX_COMPARED_IMAGES, len(test_paths) // 3))
    probe_path = compared_paths[0]
    *earlier_batches, last_batch = Counter(map(get_domain, train_paths)).items()
    domain_count = len(earlier_batches) + 1
    classes = ",".join(sorted(set(map(get_label, train_paths))))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    serve_arguments = ["serve", "--home", home, "--brokers", f"127.0.0.1:{port}", "--http", "off"]
    with run_server("broker", "--home", home, "--port", str(port)):
        with run_server(*serve_arguments, "--classes", classes) as daemon:
            client = KafkaClient(f"127.0.0.1:{port}")
            client.request_predictions([probe_path])  # A zero-shot prediction shows that the daemon is ready.
            client.send_samples(train_paths)
            latencies = train_domains(client, dict(earlier_batches), probe_path)
            client.wait_for_revision(domain_count - 1, probe_path)
            baseline_predictions = client.request_predictions(compared_paths)

            latencies += train_domains(client, dict([last_batch]), probe_path)
            client.wait_for_revision(domain_count, probe_path)
            test_predictions = client.request_predictions(test_paths)

            rollback_command = [*SPROMPTS_COMMAND, "sessions", "rollback", "--yes", "--home", home]
            subprocess.run(rollback_command, check=True, stdout=sys.stderr)
            client.wait_for_revision(domain_count + 1, probe_path)
            predictions_after_rollback = client.request_predictions(compared_paths)
        with run_server(*serve_arguments):
            predictions_after_restart = client.request_predictions(compared_paths)

    test_results = list(zip(test_paths, test_predictions, strict=True))
    return {
        "sessions": len({prediction["session"] for prediction in test_predictions}),
        "accuracy": fmean(prediction["label"] == get_label(path) for path, prediction in test_results),
        "routing_accuracy": fmean(
            prediction["domain"] == get_domain(path) for path, prediction in test_results
        ),
        "latency_during_training": {
            "requests": len(latencies),
            "median_s": median(latencies),
            "max_s": max(latencies),
        },
        "changed_after_rollback": compare_predictions(baseline_predictions, predictions_after_rollback),
        "changed_after_restart": compare_predictions(baseline_predictions, predictions_after_restart),
        "exit_status": daemon.returncode,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_home:
        print(json.dumps(run_benchmark(Path(sys.argv[1]), temporary_home), indent=1))
