"""Messages that the broker refuses as too large, on a broker that grants only the documented permissions."""

import logging
from contextlib import closing
from types import SimpleNamespace

import orjson
import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ResourcePatternType,
    ResourceType,
)

from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.kafka.errors import translate_kafka_errors
from sprompts.daemon.kafka.publisher import Publisher
from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.daemon.local_broker.ports import LOOPBACK_HOST, find_free_port
from sprompts.errors import SpromptsError
from sprompts.protocol.topics import MAX_MESSAGE_BYTES

# Clients of the plaintext listener, such as the harness, are superusers.
PROPERTIES_TEMPLATE = """
listeners=PLAINTEXT://{{address}},CONTROLLER://{{controller}},SASL://{address}
advertised.listeners=PLAINTEXT://{{address}},SASL://{address}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL:SASL_PLAINTEXT
sasl.enabled.mechanisms=PLAIN
listener.name.sasl.plain.sasl.jaas.config={login_module} required user_daemon="password";
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
num.network.threads=1
"""
PERMISSIONS = {
    ResourceType.TOPIC: (AclOperation.READ, AclOperation.WRITE, AclOperation.CREATE),
    ResourceType.GROUP: (AclOperation.READ,),
    ResourceType.TRANSACTIONAL_ID: (AclOperation.WRITE,),
}
LARGE_VALUE = b"x" * 900_000


@pytest.fixture(scope="module")
def authorizing_broker(tmp_path_factory):
    address = f"{LOOPBACK_HOST}:{find_free_port()}"
    login_module = "org.apache.kafka.common.security.plain.PlainLoginModule"
    properties = PROPERTIES_TEMPLATE.format(address=address, login_module=login_module)
    with run_local_broker(tmp_path_factory.mktemp("kafka"), extra_properties=properties) as local_broker:
        yield SimpleNamespace(superuser_address=local_broker.address, user_address=address)
        local_broker.process.kill()


@pytest.fixture
def broker(authorizing_broker):
    return authorizing_broker.superuser_address


@pytest.fixture
def credentials(harness, authorizing_broker):
    """The settings of a user who has `PERMISSIONS` under the harness's prefix, and no DescribeConfigs."""
    bindings = [
        AclBinding(
            resource_type,
            f"{harness.prefix}.",
            ResourcePatternType.PREFIXED,
            "User:daemon",
            "*",
            operation,
            AclPermissionType.ALLOW,
        )
        for resource_type, operations in PERMISSIONS.items()
        for operation in operations
    ]
    for creation in harness.admin.create_acls(bindings).values():
        creation.result(30)
    harness.create_topics()
    return {
        "brokers": authorizing_broker.user_address,
        "security_protocol": "SASL_PLAINTEXT",
        "sasl_username": "daemon",
        "sasl_password": "password",
    }


def set_size_limit(harness, topic, max_bytes):
    entry = ConfigEntry("max.message.bytes", str(max_bytes), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", f"{harness.prefix}.{topic}", incremental_configs=[entry])
    harness.admin.incremental_alter_configs([resource])[resource].result(30)

    def is_applied():
        configs = harness.admin.describe_configs([resource])[resource].result(30)
        return configs["max.message.bytes"].value == str(max_bytes)

    harness.wait_until(is_applied)


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_no_role_is_blocked_by_a_limit_that_is_unreadable_and_lowered_at_run_time(
    harness, trained_model, credentials, caplog, delivery
):
    with harness.create_daemon(trained_model, delivery=delivery, **credentials) as daemon:
        set_size_limit(harness, "dead-letters", 1 << 20)
        set_size_limit(harness, "predictions", 10_000)
        with open_topic_admin(daemon.settings) as admin:
            assert admin.get_max_message_bytes(admin.topics.dead_letters) == MAX_MESSAGE_BYTES
        for topic in ("requests", "train", "feedback"):
            harness.produce(topic, LARGE_VALUE, partition=0, id="large")
            harness.produce(topic, b"x", partition=0, id="small")
        harness.produce("requests", harness.create_png(), b"k" * 20_000, partition=0, id="long key")
        harness.flush()
        dead_letters = harness.wait_for_messages("dead-letters", 6)
        responses = harness.wait_for_messages("predictions", 3)
        harness.wait_until(lambda: sum(harness.get_committed_request_offsets()) == 3)
    has_copy = sorted((body["topic"], body["offset"], bool(body["original"])) for body in dead_letters)
    assert has_copy == [
        (f"{harness.prefix}.{topic}", offset, offset == 1)
        for topic in ("feedback", "requests", "train")
        for offset in (0, 1)
    ]
    assert sorted((response["key"], "label" in response) for response in responses) == [
        (b"large", False),
        (b"long key", True),
        (b"small", False),
    ]
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_a_message_without_a_shorter_form_is_skipped_and_the_others_keep_their_order(
    harness, credentials, caplog
):
    set_size_limit(harness, "events", 1_000)
    with closing(Publisher(harness.build_settings(**credentials))) as publisher:
        for index, length in enumerate([10, 2_000, 600, 600, 2_000, 10]):
            publisher.send(
                f"{harness.prefix}.events", orjson.dumps({"id": index, "text": "x" * length}), b"k"
            )
        publisher.wait_for_acks()
    assert [event["id"] for event in harness.wait_for_messages("events", 4)] == [0, 2, 3, 5]
    assert caplog.text.count("is skipped") == 2


def test_a_response_that_is_too_large_is_replaced_by_an_error(harness, credentials):
    set_size_limit(harness, "predictions", 1_000)
    topic = f"{harness.prefix}.predictions"
    with closing(Publisher(harness.build_settings(**credentials))) as publisher:
        publisher.send(topic, orjson.dumps({"id": 7, "label": "x" * 2_000}), b"camera")
        publisher.wait_for_acks()
    [response] = harness.wait_for_messages("predictions", 1)
    assert response["id"] == 7
    assert response["error"] == f"The response exceeds max.message.bytes of the topic {topic}."


def test_an_input_message_that_is_too_large_raises_an_error(harness, credentials):
    set_size_limit(harness, "train", 1_000)
    settings = harness.build_settings(**credentials)

    def publish_large_value():
        with translate_kafka_errors(settings), closing(Publisher(settings)) as publisher:
            publisher.send(f"{harness.prefix}.train", LARGE_VALUE)
            publisher.wait_for_acks()

    with pytest.raises(SpromptsError, match=rf"900,0\d\d bytes exceeds the limit of {harness.prefix}.train"):
        publish_large_value()
