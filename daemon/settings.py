"""Declares every setting. Precedence, highest first: flag, `SPROMPTS_<NAME>` variable, `sprompts.toml`."""

import json
import os
import re
import stat
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import platformdirs
from pydantic import ByteSize, Field, SecretStr, field_validator
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from sprompts.core.identity import ModelIdentity
from sprompts.core.options import MethodName, Options, Precision, Speed
from sprompts.errors import SpromptsError

ENVIRONMENT_PREFIX = "SPROMPTS_"
FILE_VALUES_KEYWORD = "_file_values"
"""The keyword argument through which `load_settings` passes the values of the settings file."""
DEFAULT_KAFKA_PORT = 9092

SecurityProtocol = Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]


def parse_address(address: str, default_port: int | None = None) -> tuple[str, int]:
    """Split `host:port` into the host, without IPv6 brackets, and the port.

    Raises:
        ValueError: `address` is malformed, or has no port and `default_port` is None.
    """
    host, colon, port = address.rpartition(":")
    if not colon and default_port:
        host = address
        port = str(default_port)
    if not host or "/" in host or "@" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("an address must have the form host:port")
    return host.strip("[]"), int(port)


class Settings(BaseSettings):
    """The validated settings.

    `Settings(...)` reads its keyword arguments and the environment. `load_settings` also reads the settings
    file. Each field is a flag of every command, and its description is that flag's help text.
    """

    model_config = SettingsConfigDict(
        env_prefix=ENVIRONMENT_PREFIX,
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )

    home: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("sprompts"),
        description="Directory for the SQLite registry, temporary files and the local broker's data.",
    )
    database_url: SecretStr | None = Field(
        default=None, description="A PostgreSQL or SQLite URL. Default: SQLite in the home directory."
    )
    brokers: str = Field(default="127.0.0.1:9092", description="Kafka brokers, as host:port,host:port.")
    topic_prefix: str = Field(
        default="sprompts",
        pattern=r"^[A-Za-z0-9._-]{1,180}$",
        description="Prefix of every topic name and consumer group name.",
    )
    take_over: bool = Field(
        default=False, description="Take topic_prefix back from a stopped registry that superseded this one."
    )
    replay: bool = Field(
        default=False,
        description=(
            "Also read the messages that this registry skipped because another registry, "
            "or this one before a restore, had handled them."
        ),
    )
    http: str = Field(
        default="127.0.0.1:9400", description="Address of the status page, metrics and probes, or `off`."
    )
    http_token: SecretStr | None = Field(
        default=None,
        description="Access token of the status page and metrics; required on a non-loopback address.",
    )
    log_format: Literal["text", "json"] = Field(default="text", description="Format of the daemon's log.")

    security_protocol: SecurityProtocol | None = Field(
        default=None,
        description=(
            "Kafka security protocol. "
            "Default: SASL_SSL with SASL credentials, SSL with a PEM file, otherwise PLAINTEXT."
        ),
    )
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = Field(
        default="PLAIN", description="SASL authentication mechanism."
    )
    sasl_username: str | None = Field(default=None, description="SASL user name.")
    sasl_password: SecretStr | None = Field(
        default=None, description="SASL password. Flags are visible to other users, so prefer the variable."
    )
    ssl_ca_location: Path | None = Field(
        default=None, description="PEM file of the trusted certificate authorities. Default: the system's."
    )
    ssl_certificate_location: Path | None = Field(
        default=None, description="PEM file of the client certificate, for mutual TLS."
    )
    ssl_key_location: Path | None = Field(
        default=None, description="PEM file of the client's private key. Default: the certificate file."
    )
    ssl_key_password: SecretStr | None = Field(
        default=None, description="Password of an encrypted private key."
    )
    ssl_endpoint_identification_algorithm: Literal["https", "none"] = Field(
        default="https", description="Whether a broker's certificate must match its host name."
    )

    method: MethodName = Field(
        default="one-pass", description="Training method. Default: the registry's, or one-pass."
    )
    backbone: str | None = Field(
        default=None,
        description=(
            "A ViT by name or directory, or a pair PHOTOS+THUMBNAILS. "
            "Default: the registry's, or dinov2-base+ViT-B-16."
        ),
    )
    device: str = Field(
        default="auto",
        description="Device of the model: auto, cpu, cuda or cuda:N. With auto, `serve` uses every GPU.",
    )
    precision: Precision = Field(
        default="auto", description="Numeric precision; auto selects the fastest for the device."
    )
    speed: Speed = Field(
        default="balanced",
        description="Trade-off between accuracy and speed. Default: the registry's, or balanced.",
    )
    epochs: int | None = Field(
        default=None, ge=0, description="Training epochs per batch. Default: the method's."
    )
    learning_rate: float | None = Field(
        default=None, gt=0, description="Learning rate of the prompts. Default: the method's."
    )
    augment: bool = Field(
        default=True, description="Whether s-liprompts and s-iprompts train on random crops."
    )
    mirror: bool | None = Field(
        default=None,
        description="Whether half of those crops are mirrored. Default: only with `evaluate --preset`.",
    )
    classes: Annotated[tuple[str, ...], NoDecode] = Field(
        default=(),
        description="Comma-separated class names for zero-shot predictions while no session is active.",
    )

    quiet_seconds: float = Field(
        default=300, ge=0, description="Idle timeout that completes an unnamed batch; 0 disables it."
    )
    batch_age_seconds: float = Field(
        default=86_400, ge=0, description="Age that completes an unnamed batch; 0 disables it."
    )
    batch_samples: int = Field(
        default=0, ge=0, description="Sample count that completes an unnamed batch; 0 disables it."
    )
    max_open_batches: int = Field(
        default=1_000,
        ge=1,
        description="Maximum named batches that one domain receives at a time; more become dead letters.",
    )
    max_buffer_bytes: ByteSize = Field(
        default=ByteSize(20 << 30),
        ge=1,
        description="Size of the buffered images at which ingest pauses, and maximum size of a batch.",
    )
    uri_prefixes: Annotated[tuple[str, ...], NoDecode] = Field(
        default=(), description="Comma-separated prefixes under which a message's `uri` may be read."
    )
    lease_seconds: float = Field(
        default=60, ge=1, description="Time after which a learner's lease on a batch expires unless renewed."
    )
    activation: Literal["auto", "manual"] = Field(
        default="auto", description="With manual, a session that passes the gate is held for approval."
    )
    rollback_depth: int | None = Field(
        default=None,
        ge=1,
        le=1_000_000_000,
        description="Replaced sessions per domain that keep their tensors. Default: the registry's, or 10.",
    )
    delivery: Literal["at-least-once", "exactly-once"] = Field(
        default="at-least-once", description="Delivery guarantee of predictions."
    )
    request_batch: int | None = Field(
        default=None, ge=1, description="Maximum images per forward pass. Default: depends on the device."
    )
    request_wait_ms: float = Field(
        default=0, ge=0, le=10_000, description="Time that an idle model waits to fill an inference batch."
    )
    feedback_hours: float = Field(
        default=168, gt=0, description="Time that a prediction and its feedback are retained for matching."
    )
    feedback_answers: int = Field(
        default=2_000_000,
        ge=1,
        description="Maximum predictions retained for feedback; the oldest are evicted first.",
    )
    retention_hours: int = Field(default=168, ge=1, description="Retention of newly created topics.")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Return the sources, highest precedence first: keyword arguments, environment, settings file."""
        keyword_arguments = cast(InitSettingsSource, init_settings).init_kwargs
        file_values = keyword_arguments.pop(FILE_VALUES_KEYWORD, {})
        return init_settings, env_settings, InitSettingsSource(settings_cls, file_values)

    @field_validator("home", "ssl_ca_location", "ssl_certificate_location", "ssl_key_location")
    @classmethod
    def _make_path_absolute(cls, path: Path | None) -> Path | None:
        try:
            return path and path.expanduser().absolute()
        except RuntimeError:
            raise ValueError(f"the home directory in {path} cannot be determined") from None

    @field_validator("security_protocol", "sasl_mechanism", mode="before")
    @classmethod
    def _convert_to_uppercase(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @field_validator("brokers", mode="before")
    @classmethod
    def _normalize_brokers(cls, value: Any) -> str:
        """Accept a list or comma-separated text, and return comma-separated addresses."""
        entries = value if isinstance(value, list | tuple) else str(value).split(",")
        addresses = [str(entry).strip() for entry in entries]
        if not addresses:
            raise ValueError("at least one broker is required")
        for address in addresses:
            parse_address(address, default_port=DEFAULT_KAFKA_PORT)
        return ",".join(addresses)

    @field_validator("http")
    @classmethod
    def _validate_http_address(cls, value: str) -> str:
        if value != "off":
            parse_address(value)
        return value

    @field_validator("http_token")
    @classmethod
    def _validate_http_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        # A token read from a file often ends in a newline, which an HTTP header cannot contain.
        text = token.get_secret_value().strip()
        if not re.fullmatch(r"[!-~]{16,1000}", text):
            raise ValueError("a token must have 16 to 1,000 ASCII characters and no spaces")
        return SecretStr(text)

    @field_validator("classes", "uri_prefixes", mode="before")
    @classmethod
    def _parse_text_list(cls, value: Any) -> Any:
        """Accept a list, a JSON array or comma-separated text. Strip the items and drop empty ones."""
        if isinstance(value, str):
            value = json.loads(value) if value.lstrip().startswith("[") else value.split(",")
        if not isinstance(value, list | tuple):
            return value
        return tuple(str(item).strip() for item in value if str(item).strip())

    @property
    def effective_security_protocol(self) -> SecurityProtocol:
        """`security_protocol`, or the protocol that the credentials imply if it is not set.

        Any credential enables TLS, so that by default none is ignored or sent in plaintext.
        """
        if self.security_protocol:
            return self.security_protocol
        if self.sasl_username or self.sasl_password:
            return "SASL_SSL"
        pem_files = (self.ssl_ca_location, self.ssl_certificate_location, self.ssl_key_location)
        return "SSL" if any(pem_files) else "PLAINTEXT"

    @property
    def default_database_path(self) -> Path:
        """The SQLite file that is used if `database_url` is not set."""
        return self.home / "registry.db"

    def is_explicitly_set(self, name: str) -> bool:
        """Return whether any source set the setting `name`, even to its default value."""
        return name in self.model_fields_set and getattr(self, name) is not None

    def has_registry(self) -> bool:
        """Return whether `database_url` is set or the default SQLite file exists."""
        return bool(self.database_url) or self.default_database_path.exists()

    def ensure_private_home(self) -> Path:
        """Create `home` if it is missing, set its mode to 0700 because it holds images, and return it."""
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            home_stat = self.home.stat()
            is_owner = home_stat.st_uid == os.getuid()
            is_accessible_to_others = home_stat.st_mode & 0o077
            # A sticky directory such as /tmp is shared intentionally; each file in it gets a private mode.
            is_sticky = home_stat.st_mode & stat.S_ISVTX
            if is_owner and is_accessible_to_others and not is_sticky:
                self.home.chmod(0o700)
        except OSError as error:
            raise SpromptsError(f"Cannot use {self.home} as the home directory: {error.strerror}.") from None
        return self.home

    def get_registry_url(self) -> str:
        """Return the URL for `Registry(...)`, creating `home` if the default SQLite file is used.

        The URL may contain a password: display `Registry.location` instead.
        """
        if self.database_url:
            return self.database_url.get_secret_value()
        self.ensure_private_home()
        escaped_path = str(self.default_database_path).replace("%", "%25").replace("?", "%3F")
        return f"sqlite:///{escaped_path}"

    def build_options(self, recorded_identity: ModelIdentity | None = None) -> Options:
        """Return the model's options.

        Args:
            recorded_identity: The identity stored in a registry or an export. It supplies `method`,
                `backbone` and `speed` where those settings are not explicitly set.
        """
        identity_options: dict[str, Any] = {
            "method": self.method,
            "backbone": self.backbone,
            "speed": self.speed,
        }
        if recorded_identity:
            for name, value in recorded_identity.get_option_values().items():
                if not self.is_explicitly_set(name):
                    identity_options[name] = value
        return Options(
            **identity_options,
            device=self.device,
            precision=self.precision,
            epochs=self.epochs,
            learning_rate=self.learning_rate,
            augment=self.augment,
            mirror=self.mirror,
            classes=self.classes,
            batch_size=self.request_batch,
            scratch=self.ensure_private_home(),
        )
