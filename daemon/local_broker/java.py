"""Locates Java and Maven, installing them from conda-forge if necessary, and downloads JAR files."""

import functools
import os
import re
import shutil
import ssl
import subprocess
from collections.abc import Sequence
from pathlib import Path

from sprompts.daemon.local_broker import processes, tool_cache

MIN_JAVA_VERSION = 17
"""The oldest Java that runs a Kafka 4 broker."""
_CONDA_SPECS = ("openjdk 25.*", "maven 3.*")
_COPY_DEPENDENCIES_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"

_TRUST_STORE_FILE = "trust.jks"
# Reads PEM certificates from standard input and saves them as the trust store args[0], in one JVM start.
# `keytool -importcert` takes one certificate at a time, so it would start some 150 JVMs. The JKS type can be
# read without a password. This is a compact source file, which needs Java 25.
_TRUST_STORE_PROGRAM = """\
void main(String[] args) throws Exception {
    var store = KeyStore.getInstance("JKS");
    store.load(null, null);
    for (var certificate : CertificateFactory.getInstance("X.509").generateCertificates(System.in)) {
        store.setCertificateEntry("ca-" + store.size(), certificate);
    }
    try (var output = new FileOutputStream(args[0])) {
        store.store(output, new char[0]);
    }
}
"""


def get_java_executable() -> Path:
    """Return the `java` on PATH if it is recent enough, or else one installed from conda-forge."""
    return _find_system_java() or _get_conda_executable("java")


def download_jars(product_name: str, artifacts: Sequence[str], directory: Path) -> None:
    """Download Maven artifacts and their dependencies into `directory`/jars.

    Args:
        product_name: Names the artifacts in the error message.
        artifacts: Coordinates of the form `group:artifact:version`.
        directory: An existing directory, which also receives the generated build files.
    """
    java_executable = get_java_executable()
    maven_executable = shutil.which("mvn") or _get_conda_executable("mvn")
    environment = {**os.environ, "JAVA_HOME": str(java_executable.resolve().parents[1])}
    if not _find_system_java():
        # A downloaded Java lacks the certificate authorities that were added to this machine, such as that
        # of a company's proxy.
        certificates = ssl.create_default_context().get_ca_certs(binary_form=True)
        if certificates:
            _write_trust_store(java_executable, certificates, directory)
            user_options = os.environ.get("MAVEN_OPTS", "")
            environment["MAVEN_OPTS"] = f"-Djavax.net.ssl.trustStore={_TRUST_STORE_FILE} {user_options}"
    (directory / "pom.xml").write_text(_build_pom(artifacts))
    options = ["--batch-mode", "--quiet", "--strict-checksums", "-DoutputDirectory=jars"]
    processes.run_command(
        f"fetch {product_name} with Maven",
        [maven_executable, *options, _COPY_DEPENDENCIES_GOAL],
        cwd=directory,
        env=environment,
    )


@functools.cache
def _find_system_java() -> Path | None:
    """Return the `java` on PATH, or None if it is missing or older than MIN_JAVA_VERSION."""
    executable = shutil.which("java")
    if not executable:
        return None
    result = subprocess.run([executable, "-version"], capture_output=True, text=True, errors="replace")
    version_match = re.search(r'version "(\d+)', result.stderr)
    return Path(executable) if version_match and int(version_match[1]) >= MIN_JAVA_VERSION else None


def _get_conda_executable(name: str) -> Path:
    return tool_cache.get_conda_bin_directory(*_CONDA_SPECS) / name


def _write_trust_store(java_executable: Path, certificates: Sequence[bytes], directory: Path) -> None:
    """Save the DER-encoded `certificates` as the Java trust store `directory`/_TRUST_STORE_FILE."""
    source_name = "WriteTrustStore.java"
    (directory / source_name).write_text(_TRUST_STORE_PROGRAM)
    processes.run_command(
        "create a Java trust store from the system's certificates",
        [java_executable, source_name, _TRUST_STORE_FILE],
        cwd=directory,
        input="".join(map(ssl.DER_cert_to_PEM_cert, certificates)),
    )


def _build_pom(artifacts: Sequence[str]) -> str:
    """Return a minimal Maven project file that depends on `artifacts`."""
    project = _format_coordinates("sprompts:jars:1")
    dependencies = "".join(
        f"<dependency>{_format_coordinates(artifact)}</dependency>" for artifact in artifacts
    )
    return (
        f"<project><modelVersion>4.0.0</modelVersion>{project}"
        f"<dependencies>{dependencies}</dependencies></project>"
    )


def _format_coordinates(artifact: str) -> str:
    group_id, artifact_id, version = artifact.split(":")
    return f"<groupId>{group_id}</groupId><artifactId>{artifact_id}</artifactId><version>{version}</version>"
