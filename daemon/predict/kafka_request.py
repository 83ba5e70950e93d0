"""Converts Kafka records to requests for the serving pipeline."""

from collections.abc import Iterable
from dataclasses import dataclass

from sprompts.daemon.kafka.records import Record
from sprompts.daemon.predict.offset_tracker import OffsetTracker
from sprompts.daemon.serving.pipeline import InFlightRequest
from sprompts.protocol.requests import parse_request

# After decoding, a record's value is needed only for a dead letter, and several batches of large images
# would exhaust the memory.
MAX_RETAINED_VALUE_BYTES = 512 << 10


@dataclass(slots=True)
class KafkaContext:
    """What the delivery needs in order to respond to a request and commit its offset."""

    record: Record
    tracker: OffsetTracker
    """The tracker of the assignment under which the record was fetched."""
    is_value_released: bool = False


type KafkaRequest = InFlightRequest[KafkaContext]


def parse_record(record: Record, tracker: OffsetTracker) -> KafkaRequest:
    """Parse `record`. If it is malformed, the returned request has the error as its `result`."""
    request = parse_request(
        record.value, record.headers, f"{record.topic}-{record.partition}-{record.offset}"
    )
    return InFlightRequest.from_request(request, KafkaContext(record, tracker), record.timestamp / 1000)


def release_large_values(requests: Iterable[KafkaRequest]) -> None:
    """Drop the record value of each decoded request that is larger than `MAX_RETAINED_VALUE_BYTES`."""
    for request in requests:
        context = request.context
        if request.result is None and len(context.record.value or b"") > MAX_RETAINED_VALUE_BYTES:
            context.record = context.record._replace(value=None)
            context.is_value_released = True
