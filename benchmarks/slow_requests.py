"""Measures one producer's latency while another sends 50-megapixel PNGs, with a backbone of negligible cost.

    python benchmarks/slow_requests.py [at-least-once|exactly-once] [SECONDS] [BROKERS]

The first producer sends SMALL_IMAGES_PER_SECOND thumbnails, alone and then for SECONDS beside the second.
A thumbnail without a response DRAIN_SECONDS after that counts with its wait so far. Without BROKERS, a
temporary broker is started.
"""

import io
import json
import statistics
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

from ceiling import MINIMAL_CLIP_CONFIG
from confluent_kafka import Consumer, Producer, TopicPartition
from open_clip import CLIP
from PIL import Image
from safetensors.torch import save_file

from sprompts.core.session import Sample
from sprompts.daemon.kafka.admin import PARTITION_COUNT
from sprompts.daemon.learn.training import learn_session
from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.daemon.serve import Daemon
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry

SMALL_IMAGES_PER_SECOND = 20
LARGE_IMAGES_PER_SECOND = 10
LARGE_IMAGE_SIZE = (8660, 5774)
BASELINE_SECONDS = 5
DRAIN_SECONDS = 5
CONSUMER_CONFIG: dict[str, str | int] = {
    "group.id": "unused",
    "enable.auto.commit": False,
    "fetch.wait.max.ms": 10,
}


def encode_png(size: tuple[int, int], gray_level: int) -> bytes:
    buffer = io.BytesIO()
    Image.new("RGB", size, (gray_level,) * 3).save(buffer, "PNG")
    return buffer.getvalue()


class Traffic:
    """Sends requests at a fixed rate, and records when their responses arrive."""

    def __init__(self, settings: Settings) -> None:
        self.errors: dict[str, str] = {}
        self._sent_times: dict[str, float] = {}
        self._response_times: dict[str, float] = {}
        self._prefix = settings.topic_prefix
        self._config: dict[str, str | int] = {"bootstrap.servers": settings.brokers, "log_level": 0}
        self._stopping = threading.Event()
        self._receiver = threading.Thread(target=self._receive_responses, daemon=True)
        self._receiver.start()

    def send_requests(self, name: str, image: bytes, per_second: int, seconds: int) -> None:
        producer = Producer(self._config | {"linger.ms": 0})
        start_time = time.perf_counter()
        for index in range(per_second * seconds):
            time.sleep(max(0, start_time + index / per_second - time.perf_counter()))
            request_id = f"{name}-{index}"
            self._sent_times[request_id] = time.perf_counter()
            producer.produce(f"{self._prefix}.requests", image, headers=[("id", request_id)])
        producer.flush(30)

    def summarize_latency(self, name: str) -> dict[str, float]:
        now = time.perf_counter()
        request_ids = [request_id for request_id in self._sent_times if request_id.startswith(name)]
        latencies = [self._response_times.get(key, now) - self._sent_times[key] for key in request_ids]
        return {
            "sent": len(request_ids),
            "responses": len(self._response_times.keys() & request_ids),
            "errors": len(self.errors.keys() & request_ids),
            "median_ms": round(1000 * statistics.median(latencies), 1),
            "p99_ms": round(1000 * statistics.quantiles(latencies, n=100, method="inclusive")[-1], 1),
        }

    def close(self) -> None:
        self._stopping.set()
        self._receiver.join()

    def _receive_responses(self) -> None:
        with closing(Consumer(self._config | CONSUMER_CONFIG)) as consumer:
            topic = f"{self._prefix}.predictions"
            consumer.assign([TopicPartition(topic, index, 0) for index in range(PARTITION_COUNT)])
            while not self._stopping.is_set():
                if (message := consumer.poll(0.1)) and not message.error():
                    response = json.loads(message.value() or b"")
                    self._response_times[response["id"]] = time.perf_counter()
                    if "error" in response:
                        self.errors[response["id"]] = response["error"]


def main(delivery: str, seconds: int, brokers: str | None) -> None:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_file(CLIP(**MINIMAL_CLIP_CONFIG).state_dict(), home / "open_clip_model.safetensors")
        (home / "open_clip_config.json").write_text(json.dumps({"model_cfg": MINIMAL_CLIP_CONFIG}))
        settings = Settings.model_validate(
            {
                "home": home,
                "database_url": None,
                "brokers": brokers or stack.enter_context(run_local_broker(home / "kafka")).address,
                "topic_prefix": f"benchmark-{uuid.uuid4().hex[:8]}",
                "http": "off",
                "backbone": str(home),
                "epochs": 0,
                "delivery": delivery,
            }
        )
        registry = stack.enter_context(Registry(settings.get_registry_url()))
        model = open_model(settings, registry)
        levels = [*range(10), *range(246, 256)]
        samples = [Sample(encode_png((32, 32), level), "ab"[level > 127]) for level in levels]
        learn_session(registry, model, "day", samples)
        large_image = encode_png(LARGE_IMAGE_SIZE, 128)
        stack.enter_context(Daemon(settings, ["predict"], model=model))
        traffic = stack.enter_context(closing(Traffic(settings)))

        traffic.send_requests("alone", samples[0].image, SMALL_IMAGES_PER_SECOND, BASELINE_SECONDS)
        large_sender = threading.Thread(
            target=traffic.send_requests, args=("large", large_image, LARGE_IMAGES_PER_SECOND, seconds)
        )
        large_sender.start()
        traffic.send_requests("beside", samples[0].image, SMALL_IMAGES_PER_SECOND, seconds)
        large_sender.join()
        time.sleep(DRAIN_SECONDS)
        health = get_status_report(registry).health
        latencies = {name: traffic.summarize_latency(name) for name in ("alone", "beside", "large")}
        print(json.dumps({"delivery": delivery, **latencies, "status": [health.headline, *health.details]}))


if __name__ == "__main__":
    main(
        delivery=sys.argv[1] if len(sys.argv) > 1 else "at-least-once",
        seconds=int(sys.argv[2]) if len(sys.argv) > 2 else 45,
        brokers=sys.argv[3] if len(sys.argv) > 3 else None,
    )
