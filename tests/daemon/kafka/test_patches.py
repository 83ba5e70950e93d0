"""The process-wide patches of kafka-python."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from kafka.protocol.metadata import ApiVersionsResponse

from sprompts.daemon.kafka.patches import install_patches


def test_concurrent_first_decodes_of_a_response_cache_a_valid_decoder(monkeypatch):
    """The daemon's roles connect concurrently, and kafka-python compiles each decoder on first use."""
    install_patches()
    struct = ApiVersionsResponse._struct
    encoded_response = ApiVersionsResponse(error_code=0, api_keys=[], version=0).encode()
    emit_decode_from = struct.emit_decode_from
    first_entered = threading.Event()
    second_entered = threading.Event()
    first_finished = threading.Event()

    def emit_with_interleaving(*args, **kwargs):
        if first_entered.is_set():
            second_entered.set()
            first_finished.wait(1)
        else:
            first_entered.set()
            second_entered.wait(1)
        emit_decode_from(*args, **kwargs)

    monkeypatch.setattr(struct, "_compiled_encoders", {})
    monkeypatch.setattr(struct, "_data_class", struct._data_class)
    monkeypatch.setattr(struct, "emit_decode_from", emit_with_interleaving)
    with ThreadPoolExecutor(2) as pool:
        first_decode = pool.submit(ApiVersionsResponse.decode, encoded_response, version=0)
        first_decode.add_done_callback(lambda _: first_finished.set())
        assert first_entered.wait(60)
        pool.submit(ApiVersionsResponse.decode, encoded_response, version=0)
    assert isinstance(ApiVersionsResponse.decode(encoded_response, version=0), ApiVersionsResponse)


INSTALLATION_SCRIPT = """
from kafka.protocol.schemas import StructField
from kafka.record.default_records import DefaultRecordBatch

def get_methods():
    return {StructField.compiled_decode_from, DefaultRecordBatch._read_msg}

original_methods = get_methods()
from sprompts.daemon.kafka import connection, group_consumer, transactions
from sprompts.daemon.settings import Settings
assert get_methods() == original_methods
connection.create_client(dict, Settings())
assert get_methods().isdisjoint(original_methods)
"""


def test_patches_are_installed_by_creating_a_client_and_not_by_an_import():
    subprocess.run([sys.executable, "-c", INSTALLATION_SCRIPT], check=True, timeout=120)
