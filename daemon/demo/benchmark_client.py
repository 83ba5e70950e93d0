"""The benchmark's Kafka client process. It stays connected, so that only the round trips are timed."""

import time
from collections.abc import Sequence
from functools import cache

from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.kafka.consumer import TopicConsumer
from sprompts.daemon.kafka.publisher import Publisher
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError

RESPONSE_TIMEOUT_SECONDS = 120


def send_requests_and_wait(settings: Settings, images: Sequence[bytes]) -> None:
    """Publish one request per image, and return after the same number of responses has arrived."""
    request_topic, publisher, consumer = _connect_once(settings)
    for image in images:
        publisher.send(request_topic, image)
    pending_count = len(images)
    last_response_at = time.monotonic()
    while pending_count > 0:
        if records := consumer.poll():
            pending_count -= len(records)
            last_response_at = time.monotonic()
        elif time.monotonic() - last_response_at > RESPONSE_TIMEOUT_SECONDS:
            raise SpromptsError(
                f"{pending_count} benchmark request(s) had no response within {RESPONSE_TIMEOUT_SECONDS} s."
            )


@cache
def _connect_once(settings: Settings) -> tuple[str, Publisher, TopicConsumer]:
    """Return the request topic, a publisher, and a consumer at the end of the predictions topic."""
    consumer = TopicConsumer(settings)
    with open_topic_admin(settings) as admin:
        consumer.assign_topic(admin, admin.topics.predictions)
        return admin.topics.requests, Publisher(settings), consumer
