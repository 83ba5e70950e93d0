"""Starting, stopping and restarting the local Kafka broker."""

import socket

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.daemon.local_broker.ports import LOOPBACK_HOST
from sprompts.errors import SpromptsError


def test_large_message_survives_a_restart(tmp_path):
    directory = tmp_path / "a directory, é"
    payload = bytes(8 * 2**20)
    with run_local_broker(directory) as broker:
        producer = Producer({"bootstrap.servers": broker.address, "message.max.bytes": 16 * 2**20})
        producer.produce("photos", payload, partition=0)
        assert producer.flush(60) == 0
        del producer
        with pytest.raises(SpromptsError, match="already running"), run_local_broker(directory):
            pass
    assert broker.process.poll() is not None

    with run_local_broker(directory) as broker:
        consumer = Consumer({"bootstrap.servers": broker.address, "group.id": "reader"})
        consumer.assign([TopicPartition("photos", 0, 0)])
        message = consumer.poll(60)
        consumer.close()
    assert message.value() == payload


def test_error_names_the_port_in_use(tmp_path):
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        port = listener.getsockname()[1]
        with (
            pytest.raises(SpromptsError, match=f":{port}: address already in use"),
            run_local_broker(tmp_path, port),
        ):
            pass
