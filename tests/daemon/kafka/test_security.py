"""TLS and SASL against a real broker with one listener per mode. Certificates are generated on every run."""

import socket
import stat
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import trustme
from confluent_kafka.admin import (
    AdminClient,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization

from sprompts.cli.main import run_command
from sprompts.daemon.client.files import classify_files, send_files
from sprompts.daemon.demo import environment as demo_environment
from sprompts.daemon.kafka import connection
from sprompts.daemon.kafka.admin import PARTITION_COUNT, TopicAdmin, open_topic_admin
from sprompts.daemon.kafka.errors import translate_kafka_errors
from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.daemon.local_broker.ports import LOOPBACK_HOST, find_free_port
from sprompts.daemon.settings import Settings
from sprompts.data.labeled_files import list_labeled_files
from sprompts.errors import SpromptsError

SECRET = "hunter2"
"""Part of every password here, so that one search of the output finds any of them."""
PASSWORD = f"{SECRET}-right"
WRONG_PASSWORD = f"{SECRET}-wrong"
SCRAM_USER = "ou=line,4"
"""Contains the two characters that SCRAM must escape."""

# ALIAS advertises itself as `localhost`, a name that the broker's certificate lacks.
LISTENER_PROTOCOLS = {
    "TLS": "SSL",
    "MTLS": "SSL",
    "SASLTLS": "SASL_SSL",
    "SASL": "SASL_PLAINTEXT",
    "ALIAS": "SSL",
}
PROPERTIES_TEMPLATE = """
listeners=PLAINTEXT://{{address}},CONTROLLER://{{controller}},{listeners}
advertised.listeners=PLAINTEXT://{{address}},{advertised_listeners}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,{protocols}
num.network.threads=1
ssl.keystore.type=PEM
ssl.keystore.location={directory}/broker.pem
ssl.truststore.type=PEM
ssl.truststore.location={directory}/ca.pem
listener.name.mtls.ssl.client.auth=required
sasl.enabled.mechanisms=PLAIN
listener.name.sasltls.sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasltls.plain.sasl.jaas.config={package}.plain.PlainLoginModule required user_line="{password}";
listener.name.sasl.plain.sasl.jaas.config={package}.plain.PlainLoginModule required user_line="{password}";
listener.name.sasltls.scram-sha-256.sasl.jaas.config={package}.scram.ScramLoginModule required;
listener.name.sasltls.scram-sha-512.sasl.jaas.config={package}.scram.ScramLoginModule required;
"""

TLS = {"ssl_ca_location": "ca.pem"}
MUTUAL_TLS = TLS | {"ssl_certificate_location": "user.pem", "ssl_key_location": "user.key"}
SASL_PLAIN = TLS | {"sasl_username": "line", "sasl_password": PASSWORD}
SASL_SCRAM = SASL_PLAIN | {"sasl_username": SCRAM_USER, "sasl_mechanism": "SCRAM-SHA-512"}


def serialize_private_key(certificate, password=None):
    """Return the private key of a trustme `certificate` as PKCS #8 PEM, encrypted if `password` is given."""
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    private_key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    return private_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
    )


def write_certificates(directory):
    trusted_ca = trustme.CA()
    untrusted_ca = trustme.CA()
    broker_certificate = trusted_ca.issue_cert("127.0.0.1")
    user_certificate = trusted_ca.issue_cert("line")
    files = {
        "ca.pem": trusted_ca.cert_pem.bytes(),
        "windows.pem": b"\xef\xbb\xbf" + trusted_ca.cert_pem.bytes().replace(b"\n", b"\r\n"),
        "untrusted-ca.pem": untrusted_ca.cert_pem.bytes(),
        "broker.pem": serialize_private_key(broker_certificate)
        + broker_certificate.cert_chain_pems[0].bytes(),
        "user.pem": user_certificate.cert_chain_pems[0].bytes(),
        "user.key": serialize_private_key(user_certificate, PASSWORD.encode()),
        "untrusted.pem": untrusted_ca.issue_cert("line").private_key_and_cert_chain_pem.bytes(),
        "store.jks": b"\xfe\xed\xfe\xed",
    }
    for name, content in files.items():
        (directory / name).write_bytes(content)


@pytest.fixture(scope="module")
def secure_broker(tmp_path_factory):
    """A broker with `addresses` by listener name, and the `directory` of the certificates."""
    directory = tmp_path_factory.mktemp("secure")
    write_certificates(directory)
    addresses = {name: f"127.0.0.1:{find_free_port()}" for name in LISTENER_PROTOCOLS}
    listeners = ",".join(f"{name}://{address}" for name, address in addresses.items())
    extra_properties = PROPERTIES_TEMPLATE.format(
        listeners=listeners,
        advertised_listeners=listeners.replace("ALIAS://127.0.0.1", "ALIAS://localhost"),
        protocols=",".join(f"{name}:{protocol}" for name, protocol in LISTENER_PROTOCOLS.items()),
        directory=directory,
        package="org.apache.kafka.common.security",
        password=PASSWORD,
    )
    with run_local_broker(directory / "kafka", extra_properties=extra_properties) as local_broker:
        admin = AdminClient({"bootstrap.servers": local_broker.address})
        for mechanism in (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512):
            credential_info = ScramCredentialInfo(mechanism, 4096)
            upsertion = UserScramCredentialUpsertion(SCRAM_USER, credential_info, PASSWORD.encode())
            admin.alter_user_scram_credentials([upsertion])[SCRAM_USER].result(60)
        del admin
        addresses["PLAINTEXT"] = local_broker.address
        addresses["TLS_BY_NAME"] = addresses["TLS"].replace("127.0.0.1", "localhost")
        yield SimpleNamespace(directory=directory, addresses=addresses)


@pytest.fixture
def broker(secure_broker, monkeypatch):
    """Override the shared broker with the plaintext listener, for the harness's own clients."""
    monkeypatch.chdir(secure_broker.directory)
    return secure_broker.addresses["PLAINTEXT"]


@pytest.fixture
def image_directory(harness, tmp_path):
    """Two class directories with 20 images in all. `a/0.png` is padded to more than 8 MiB."""
    for index in range(20):
        path = tmp_path / "photos" / "ab"[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(harness.create_png(20 + index) + bytes(8 << 20 if index == 0 else 0))
    return tmp_path / "photos"


@pytest.mark.parametrize(
    ("listener", "overrides"),
    [
        ("MTLS", MUTUAL_TLS | {"ssl_key_password": PASSWORD}),
        ("SASLTLS", SASL_SCRAM | {"delivery": "exactly-once"}),
    ],
)
def test_send_train_and_predict(secure_broker, harness, stub_model, image_directory, listener, overrides):
    with harness.create_daemon(stub_model, brokers=secure_broker.addresses[listener], **overrides) as daemon:
        send_files(daemon.settings, list_labeled_files(image_directory), "day")
        [prediction] = classify_files(daemon.settings, [image_directory / "a" / "0.png"])
    assert prediction.domain == "day"
    for path in (harness.home, *harness.home.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


@pytest.mark.parametrize(
    ("listener", "overrides"),
    [
        ("TLS", {"ssl_ca_location": "windows.pem"}),
        ("TLS_BY_NAME", TLS | {"ssl_endpoint_identification_algorithm": "none"}),
        ("SASLTLS", SASL_PLAIN),
        ("SASLTLS", SASL_SCRAM | {"sasl_mechanism": "scram-sha-256"}),
        ("SASL", SASL_PLAIN | {"security_protocol": "sasl_plaintext"}),
    ],
)
def test_other_security_modes_connect(secure_broker, harness, listener, overrides):
    settings = harness.build_settings(brokers=secure_broker.addresses[listener], **overrides)
    with open_topic_admin(settings) as admin:
        admin.ensure_topics([admin.topics.train])
    assert admin.topics.train in harness.admin.list_topics(timeout=30).topics


@pytest.mark.parametrize(
    ("listener", "overrides", "expected_error"),
    [
        (
            "SASLTLS",
            SASL_PLAIN | {"sasl_password": WRONG_PASSWORD},
            "rejected the user 'line' and its password",
        ),
        ("SASLTLS", SASL_SCRAM | {"sasl_password": WRONG_PASSWORD}, "and its password (SCRAM-SHA-512)"),
        ("SASLTLS", TLS, "require SASL authentication"),
        ("SASLTLS", TLS | {"sasl_password": PASSWORD}, "needs the settings sasl_username and"),
        ("SASL", {}, "require SASL authentication"),
        ("SASL", SASL_SCRAM | {"security_protocol": "SASL_PLAINTEXT"}, "does not offer SCRAM-SHA-512"),
        ("SASL", SASL_PLAIN, "does not appear to use TLS"),
        ("PLAINTEXT", TLS, "does not appear to use TLS"),
        ("TLS", {}, "require TLS"),
        ("TLS", SASL_PLAIN, "does not accept SASL authentication"),
        ("TLS", {"security_protocol": "SSL"}, "check ssl_ca_location"),
        ("TLS", {"ssl_ca_location": "untrusted-ca.pem"}, "check ssl_ca_location"),
        ("TLS", {"ssl_ca_location": "absent.pem"}, "absent.pem: No such file"),
        ("TLS", {"ssl_ca_location": "store.jks"}, "no certificate in PEM format"),
        ("TLS_BY_NAME", TLS, "not valid for 'localhost'"),
        ("ALIAS", TLS, "not valid for 'localhost'"),
        ("MTLS", TLS, "require a client certificate"),
        ("MTLS", TLS | {"ssl_certificate_location": "untrusted.pem"}, "rejected the client certificate"),
        ("MTLS", MUTUAL_TLS, "ssl_key_password is missing or wrong"),
        ("MTLS", MUTUAL_TLS | {"ssl_key_password": WRONG_PASSWORD}, "ssl_key_password is missing or wrong"),
        ("MTLS", MUTUAL_TLS | {"ssl_key_location": "untrusted.pem"}, "do not match"),
    ],
)
def test_connection_error_names_its_cause_and_no_secret(
    secure_broker, broker, capsys, listener, overrides, expected_error
):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in overrides.items()]
    address = secure_broker.addresses[listener]
    assert run_command(["ask", "ca.pem", "--debug", f"--brokers={address}", *flags]) == 1
    stdout, stderr = capsys.readouterr()
    assert expected_error in stderr.splitlines()[-1]
    assert SECRET not in stdout + stderr


def test_certificate_error_is_also_reported_during_the_reconnect_backoff(secure_broker, broker):
    settings = Settings(brokers=secure_broker.addresses["ALIAS"], **TLS)
    with closing(TopicAdmin(settings)) as admin:
        for _ in range(5):
            with (
                pytest.raises(SpromptsError, match="not valid for 'localhost'"),
                translate_kafka_errors(settings),
            ):
                admin.get_topic_info("any")


def test_tls_handshake_times_out_on_an_unresponsive_port(monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_MS", 500)
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        settings = Settings(brokers=f"127.0.0.1:{listener.getsockname()[1]}", security_protocol="SSL")
        with pytest.raises(SpromptsError, match="No Kafka broker is reachable"):
            TopicAdmin(settings)


def get_readiness_error(http_address):
    """Return the body of an error response from /readyz, or "" if it succeeds or is unreachable."""
    try:
        urllib.request.urlopen(f"http://{http_address}/readyz", timeout=10).close()
    except urllib.error.HTTPError as response:
        with closing(response):
            return response.read().decode()
    except OSError:
        pass
    return ""


def test_daemon_reports_failed_authentication_without_secrets(
    secure_broker, harness, postgres_url, monkeypatch, capsys, tmp_path
):
    expected_error = "rejected the user"
    http_address = f"127.0.0.1:{find_free_port()}"
    database_password = postgres_url.split(":")[2].split("@")[0]
    settings = SASL_PLAIN | {
        "sasl_password": WRONG_PASSWORD,
        "ssl_key_password": PASSWORD,
        "database_url": postgres_url,
        "brokers": secure_broker.addresses["SASLTLS"],
        "http": http_address,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"SPROMPTS_{name.upper()}", value)
    command = [sys.executable, "-m", "sprompts", "serve", "--role=ingest", "--debug"]
    log_file = tmp_path / "log"
    with log_file.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as daemon:
        try:
            readiness_error = harness.wait_until(
                lambda: expected_error in (body := get_readiness_error(http_address)) and body
            )
            harness.wait_until(
                lambda: run_command(["status", "--json"]) == 0 and expected_error in capsys.readouterr().out
            )
            for arguments in (["status"], ["status", "--json"], ["serve", "--help"]):
                assert run_command(arguments) == 0
        finally:
            daemon.terminate()
    output = readiness_error + "".join(capsys.readouterr()) + log_file.read_text()
    assert output.count(expected_error) >= 4
    assert SECRET not in output
    assert database_password not in output


@pytest.mark.parametrize(
    "url_template",
    [
        "postgresql://test:{secret}@{server}/postgres",
        "postgresql://test:a@{secret}@{server}/postgres",
        "postgresql://test:{secret}/x#@{server}/postgres",
        "postgresql://test@{server}/postgres?password={secret}",
        "postgresql://test:{secret}",
        "mysql://test:{secret}@{server}/postgres",
        "host={server} password={secret}",
    ],
)
def test_database_password_is_omitted_from_errors(postgres_url, capsys, url_template):
    server_address = postgres_url.split("@")[1].split("/")[0]
    url = url_template.format(secret=SECRET, server=server_address)
    assert run_command(["status", "--debug", "--database-url", url]) == 1
    assert SECRET not in "".join(capsys.readouterr())


def test_demo_ignores_credentials_for_its_local_broker(broker, monkeypatch):
    local_broker = SimpleNamespace(address=broker)
    monkeypatch.setattr(demo_environment, "run_local_broker", lambda directory: nullcontext(local_broker))
    monkeypatch.setattr(demo_environment, "list_domain_files", lambda root: [])
    settings = Settings(security_protocol="SASL_SSL", topic_prefix=uuid.uuid4().hex, **SASL_PLAIN)
    with (
        demo_environment.create_temporary_environment(settings, ".", print) as environment,
        open_topic_admin(environment.settings) as admin,
    ):
        admin.ensure_topics([admin.topics.train])
        assert admin.get_topic_info(admin.topics.train).partition_count == PARTITION_COUNT
