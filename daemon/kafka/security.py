"""Converts the TLS and SASL settings to client options, and diagnoses rejected connections."""

import ssl
from pathlib import Path
from typing import Any

from kafka import errors

from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError

# OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH.
_HOST_MISMATCH_CODES = (62, 64)


def build_security_options(settings: Settings) -> dict[str, Any]:
    """Return the TLS and SASL keyword arguments for a kafka-python client.

    Raises:
        SpromptsError: The settings are incomplete, or a certificate or key file is invalid.
    """
    protocol = settings.effective_security_protocol
    options: dict[str, Any] = {"security_protocol": protocol}
    if protocol.endswith("SSL"):
        options["ssl_context"] = _create_tls_context(settings)
    if protocol.startswith("SASL"):
        username = settings.sasl_username
        password = settings.sasl_password
        if not username or not password:
            raise SpromptsError(f"{protocol} needs the settings sasl_username and sasl_password.")
        if settings.sasl_mechanism != "PLAIN":  # RFC 5802 requires this escaping; kafka-python omits it.
            username = username.replace("=", "=3D").replace(",", "=2C")
        options |= {
            "sasl_mechanism": settings.sasl_mechanism,
            "sasl_plain_username": username,
            "sasl_plain_password": password.get_secret_value(),
        }
    return options


def _create_tls_context(settings: Settings) -> ssl.SSLContext:
    ca_path = settings.ssl_ca_location
    certificate_path = settings.ssl_certificate_location
    key_path = settings.ssl_key_location
    for path in filter(None, (ca_path, certificate_path, key_path)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise SpromptsError(f"Cannot read {path}: {error.strerror}.") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = settings.ssl_endpoint_identification_algorithm == "https"
    try:
        if ca_path:
            context.load_verify_locations(ca_path)
        else:
            context.load_default_certs()
    except ssl.SSLError:
        raise SpromptsError(f"{ca_path} contains no certificate in PEM format.") from None
    if key_path and not certificate_path:
        raise SpromptsError("The setting ssl_key_location needs ssl_certificate_location too.")
    if certificate_path:
        # With password=None, OpenSSL would prompt on the terminal.
        password = settings.ssl_key_password.get_secret_value() if settings.ssl_key_password else ""
        _load_client_certificate(context, certificate_path, key_path, password)
    return context


def _load_client_certificate(
    context: ssl.SSLContext, certificate_path: Path, key_path: Path | None, password: str
) -> None:
    """Load the client's certificate and key. If `key_path` is None, the certificate file holds both."""
    try:
        context.load_cert_chain(certificate_path, key_path, password)
    except ssl.SSLError as error:
        key_path = key_path or certificate_path
        if error.reason == "KEY_VALUES_MISMATCH":
            cause = "they do not match"
        elif b"ENCRYPTED" in key_path.read_bytes():
            cause = "ssl_key_password is missing or wrong"
        else:
            cause = "both must be present, in PEM format"
        raise SpromptsError(
            f"Cannot use the certificate in {certificate_path} with the key in {key_path}: {cause}."
        ) from None


def describe_security_error(settings: Settings, error: BaseException) -> str | None:
    """Return a user-facing message if `error` is an explicit TLS or SASL failure, otherwise None."""
    cluster = f"Kafka at {settings.brokers}"
    if isinstance(error, errors.SaslAuthenticationFailedError):
        return (
            f"{cluster} rejected the user {settings.sasl_username!r} and its password "
            f"({settings.sasl_mechanism}); check sasl_username and sasl_password."
        )
    if isinstance(error, errors.UnsupportedSaslMechanismError):
        return f"{cluster} does not offer {settings.sasl_mechanism}; set sasl_mechanism to one that it does."
    if isinstance(error, errors.IllegalSaslStateError):
        protocol_without_sasl = settings.effective_security_protocol.removeprefix("SASL_")
        return (
            f"{cluster} does not accept SASL authentication on this port; "
            f"set security_protocol to {protocol_without_sasl}."
        )
    tls_error = _find_tls_error(error)
    if isinstance(tls_error, ssl.SSLCertVerificationError):
        is_host_mismatch = tls_error.verify_code in _HOST_MISMATCH_CODES
        advice = "use a host name that it lists" if is_host_mismatch else "check ssl_ca_location"
        return (
            f"The certificate of {cluster} is not trusted ({tls_error.verify_message.rstrip('.')}); {advice}."
        )
    return None


def diagnose_disconnect(settings: Settings, error: BaseException, *, received_response: bool) -> str | None:
    """Return the likely reason why a broker closed a connection without reporting an error, or None.

    The only evidence is the stage that the connection had reached.

    Args:
        settings: The security settings that the connection used.
        error: The exception with which the connection closed.
        received_response: Whether the broker had responded to the first request.
    """
    if not isinstance(error, errors.KafkaConnectionError | errors.KafkaProtocolError):
        return None
    cluster = f"Kafka at {settings.brokers}"
    protocol = settings.effective_security_protocol
    if received_response:
        if protocol.startswith("SASL"):
            return None
        return (
            f"{cluster} appears to require SASL authentication; "
            f"set sasl_username and sasl_password, with security_protocol SASL_{protocol}."
        )
    if not protocol.endswith("SSL"):
        return (
            f"{cluster} closed the connection, and appears to require TLS; "
            "set security_protocol to SSL or SASL_SSL."
        )
    if "Handshake failed" in str(error) and "ALERT" not in str(error):
        return f"{cluster} does not appear to use TLS on this port; check the port and security_protocol."
    if settings.ssl_certificate_location:
        return f"{cluster} rejected the client certificate in {settings.ssl_certificate_location}."
    return (
        f"{cluster} appears to require a client certificate; "
        "set ssl_certificate_location and ssl_key_location."
    )


def _find_tls_error(error: BaseException | None) -> ssl.SSLError | None:
    """Return the first `ssl.SSLError` in the exception chain of `error`."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return error if isinstance(error, ssl.SSLError) else None
