"""Invalid and unusual messages from another Kafka client, mixed with valid ones, on a real model."""

import base64
import json
import uuid

import pytest
from confluent_kafka import Producer
from kafka.record.default_records import DefaultRecordBatch

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
WHITE_LABEL = "Café <b>\"x\"</b>; ../'y'"
BLACK_LABEL = "猫 " + "word " * 90 + "end"
ALTERNATIVE_SPELLINGS = {WHITE_LABEL: " CAFE\u0301 <B>\"X\"</B>; ../'Y' ", BLACK_LABEL: BLACK_LABEL.upper()}
DOMAIN = "../Nuit étoilée"
DOMAIN_HEADER = ("domain", DOMAIN)
LABEL_HEADER = ("label", WHITE_LABEL)


def encode_json(**fields):
    return json.dumps(fields).encode()


def build_invalid_messages(valid_image, invalid_images):
    """Return (value, extra headers, expected error text) for messages that are invalid on either topic."""
    encoded_image = base64.b64encode(valid_image).decode()
    return [
        *((image, [], expected_error) for image, expected_error in invalid_images.values()),
        (None, [], "empty"),
        (b'{"image": "AAAA', [], "not valid JSON"),
        (b'{"image": "\xff"}', [], "not valid JSON"),
        (b'{"a":' * 2000, [], "depth limit"),
        (encode_json(image="$$$$"), [], "base64"),
        (encode_json(image=[1, 2]), [], "base64"),
        (encode_json(), [], "needs an `image`"),
        (b"[1, 2]", [], "a JSON array"),
        (None, [("uri", b"/any/file.png")], "uri_prefixes"),
        (valid_image, [("domain", b"another")], "repeated"),
        (valid_image, [("domain", b"\xff")], "repeated"),
        (encode_json(image=encoded_image, domain="a\0b"), [], "U+0000"),
        (encode_json(image=encoded_image, domain="x" * 501), [], "limit is 500"),
    ]


def build_invalid_training_messages(valid_image, invalid_images):
    """Return (value, headers) pairs whose header `case` holds the expected error text."""
    cases = [
        *(
            (value, [DOMAIN_HEADER, LABEL_HEADER, *extra_headers], expected_error)
            for value, extra_headers, expected_error in build_invalid_messages(valid_image, invalid_images)
        ),
        (valid_image, [LABEL_HEADER], "no domain"),
        (valid_image, [("domain", None), LABEL_HEADER], "no domain"),
        (valid_image, [DOMAIN_HEADER], "no label"),
        (valid_image, [DOMAIN_HEADER, LABEL_HEADER, ("label", BLACK_LABEL)], "repeated"),
        (valid_image, [DOMAIN_HEADER, ("label", b"caf\xe9")], "not UTF-8"),
        (valid_image, [DOMAIN_HEADER, ("label", b"a\0")], "U+0000"),
    ]
    return [(value, [*headers, ("case", expected_error)]) for value, headers, expected_error in cases]


@pytest.fixture
def codec_producers(harness, monkeypatch):
    """One producer per codec. Teardown checks that the daemon has read a record batch of every codec."""
    consumed_codecs = set()
    uncompress = DefaultRecordBatch._maybe_uncompress

    def record_codec(batch):
        consumed_codecs.add(batch.compression_type)
        return uncompress(batch)

    monkeypatch.setattr(DefaultRecordBatch, "_maybe_uncompress", record_codec)
    producers = [
        Producer(harness.client_config | {"compression.type": codec, "linger.ms": 500}) for codec in CODECS
    ]
    for producer in producers:
        producer.list_topics(timeout=30)
    yield producers
    assert len(consumed_codecs) == len(CODECS), "a producer did not compress"


def produce_round_robin(harness, producers, topic, messages):
    """Spread `messages` over `producers`, so that each record batch mixes valid and invalid messages."""
    for index, (value, headers) in enumerate(messages):
        # The padding makes the batch compressible. The producer sends an incompressible one uncompressed.
        headers = [*headers, ("padding", b" " * 2000), ("unknown", None), ("binary", b"\xff")]
        producer = producers[index % len(producers)]
        producer.produce(f"{harness.prefix}.{topic}", value, partition=0, headers=headers)
    assert not any(producer.flush(60) for producer in producers)


def produce_in_transactions(harness, topic, value, *, aborted_headers, committed_headers):
    """Send `value` in a transaction that is aborted, and again in one that is committed."""
    producer = Producer(harness.client_config | {"transactional.id": uuid.uuid4().hex})
    producer.init_transactions(60)
    for headers, end_transaction in (
        (aborted_headers, producer.abort_transaction),
        (committed_headers, producer.commit_transaction),
    ):
        producer.begin_transaction()
        producer.produce(f"{harness.prefix}.{topic}", value, partition=0, headers=headers)
        producer.flush(60)
        end_transaction(60)


def test_valid_messages_are_processed_and_each_invalid_one_gets_its_error(
    harness,
    codec_producers,
    tiny_clip,
    make_samples,
    unusual_images,
    invalid_images,
    phone_photo,
    is_same_prediction,
):
    samples = make_samples(0, per_class=16, classes=(WHITE_LABEL, BLACK_LABEL))
    white_image = samples[0].image
    black_data_uri = "data:image/png;base64," + base64.b64encode(samples[-1].image).decode()

    valid_samples = [
        (image, [("domain", DOMAIN.upper()), ("label", ALTERNATIVE_SPELLINGS[label])])
        for image, label, _ in samples
    ]
    for unusual_image, _ in unusual_images.values():
        valid_samples.append((unusual_image, [DOMAIN_HEADER, DOMAIN_HEADER, LABEL_HEADER, ("label", None)]))
    valid_samples.append((encode_json(domain=DOMAIN, label=BLACK_LABEL, image=black_data_uri), []))
    invalid_samples = build_invalid_training_messages(white_image, invalid_images)

    values_by_id = {f"unusual {name}": unusual for name, (unusual, _) in unusual_images.items()}
    values_by_id |= {f"plain {name}": plain for name, (_, plain) in unusual_images.items()}
    values_by_id |= {f"white {codec}": white_image for codec in CODECS}
    values_by_id["data uri"] = encode_json(image=black_data_uri)
    valid_requests = [
        (value, [("id", request_id), ("domain", DOMAIN.upper())])
        for request_id, value in values_by_id.items()
    ]
    invalid_cases = build_invalid_messages(white_image, invalid_images)
    invalid_requests = [
        (value, [("id", f"invalid {index}"), DOMAIN_HEADER, *extra_headers])
        for index, (value, extra_headers, _) in enumerate(invalid_cases)
    ]
    requests_without_valid_id = [
        (white_image, []),
        (white_image, [("id", b"\xff")]),
        (white_image, [("id", "1"), ("id", "2")]),
    ]
    requests = [*valid_requests[:8], *invalid_requests, *requests_without_valid_id, *valid_requests[8:]]
    response_count = len(requests) + 2  # Also the committed request and the photo.

    with harness.create_daemon(backbone=tiny_clip, device="cpu"):
        harness.wait_until(
            lambda: f"{harness.prefix}.dead-letters" in harness.admin.list_topics(timeout=30).topics
        )
        harness.produce("train", phone_photo, partition=0, domain=DOMAIN, label=BLACK_LABEL)
        harness.produce("train", white_image, partition=0, domain=DOMAIN, label=WHITE_LABEL)
        harness.flush()
        produce_round_robin(
            harness, codec_producers, "train", [*valid_samples[:20], *invalid_samples, *valid_samples[20:]]
        )
        produce_in_transactions(
            harness,
            "train",
            white_image,
            aborted_headers=[DOMAIN_HEADER, ("label", "aborted")],
            committed_headers=[DOMAIN_HEADER, LABEL_HEADER],
        )
        harness.produce("train", {"domain": DOMAIN, "complete": True})
        harness.flush()
        [session] = harness.wait_until(harness.list_active_sessions)
        assert session.domain == DOMAIN
        assert session.sample_count == len(valid_samples) + 3
        for dead_letter in harness.wait_for_messages("dead-letters", len(invalid_samples)):
            expected_error = base64.b64decode(dict(dead_letter["original"]["headers"])["case"]).decode()
            assert expected_error in dead_letter["reason"]

        produce_round_robin(harness, codec_producers, "requests", requests)
        produce_in_transactions(
            harness,
            "requests",
            white_image,
            aborted_headers=[("id", "aborted")],
            committed_headers=[("id", "committed")],
        )
        harness.produce("requests", phone_photo, partition=0, id="photo")
        harness.flush()
        responses = {
            response["id"]: response for response in harness.wait_for_messages("predictions", response_count)
        }

    assert len(responses) == response_count
    assert "aborted" not in responses
    for name in unusual_images:
        assert is_same_prediction(responses[f"unusual {name}"], responses[f"plain {name}"]), name
    white_ids = ["committed", *(f"white {codec}" for codec in CODECS)]
    assert {responses[request_id]["label"] for request_id in white_ids} == {WHITE_LABEL}
    assert responses["photo"]["label"] == BLACK_LABEL
    assert responses["data uri"]["label"] == BLACK_LABEL
    assert {score["label"] for score in responses["photo"]["top"]} == {WHITE_LABEL, BLACK_LABEL}
    for index, (_, _, expected_error) in enumerate(invalid_cases):
        assert expected_error in responses[f"invalid {index}"]["error"]
    fallback_id_errors = {
        response.get("error")
        for request_id, response in responses.items()
        if request_id.startswith(harness.prefix)
    }
    assert fallback_id_errors == {
        None,
        "The header id is not UTF-8.",
        "The header id is repeated with different values.",
    }
