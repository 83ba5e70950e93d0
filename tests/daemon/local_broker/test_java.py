"""The trust store that a downloaded Java is given."""

import hashlib
import ssl
import subprocess

import pytest
import trustme

from sprompts.daemon.local_broker import java


def test_trust_store_contains_every_certificate(tmp_path, monkeypatch):
    # The trust store is only written by a Java as recent as the one that is downloaded.
    monkeypatch.setattr(java, "MIN_JAVA_VERSION", 25)
    java_executable = java._find_system_java.__wrapped__()
    if java_executable is None or not java_executable.resolve().with_name("javac").exists():
        pytest.skip("needs a JDK of version 25 or later on PATH")
    certificates = [ssl.PEM_cert_to_DER_cert(trustme.CA().cert_pem.bytes().decode()) for _ in range(3)]

    java._write_trust_store(java_executable, certificates, tmp_path)

    # Maven opens the store without a password, so keytool gets an empty one at its prompt.
    command = [java_executable.resolve().with_name("keytool"), "-list", "-keystore", "trust.jks"]
    listing = subprocess.run(
        command, cwd=tmp_path, input="\n", capture_output=True, text=True, check=True
    ).stdout
    assert listing.count("trustedCertEntry") == len(certificates)
    for certificate in certificates:
        assert hashlib.sha256(certificate).digest().hex(":").upper() in listing
