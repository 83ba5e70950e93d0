"""The export format: sessions in one safetensors file, as `sessions export` and `Model.save` write it.

A tensor is named `N/tensors/NAME` or `N/statistics/NAME`, where N is the index of its session in the
manifest. The file's metadata has the keys `format`, `version`, `manifest` (JSON) and `sha256` (a digest of
the manifest and all tensors). Reading and writing need no torch.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from sprompts.core.atomic_file import create_file_atomically
from sprompts.core.identity import ModelIdentity
from sprompts.core.names import get_name_key, normalize_name
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.errors import InvalidNameError, SpromptsError

FORMAT = "sprompts-sessions"
VERSION = "1"
NO_SESSIONS_MESSAGE = "No session is active, so there is nothing to write."


class Export(NamedTuple):
    """The content of an export file."""

    identity: ModelIdentity
    """The identity of the model that trained the sessions."""
    sessions: Mapping[int, Session]
    """At most one session per domain, by its id at export time. An importing registry assigns new ids."""


def compute_fingerprint(domain: str, classes: Sequence[str], checksums: Sequence[int]) -> str:
    """Return an identifier of a session that is the same in every registry and export file.

    `checksums` are the CRC-32 values of the session's tensors and statistics. A registry stores them, so it
    can compute the fingerprint without loading the tensors.
    """
    return hashlib.sha256(orjson.dumps([get_name_key(domain), classes, checksums])).hexdigest()[:16]


def compute_session_fingerprint(session: Session) -> str:
    """Return the fingerprint of a session whose tensors and statistics are both loaded."""
    checksums = [zlib.crc32(session.tensors), zlib.crc32(session.statistics)]
    return compute_fingerprint(session.domain, session.classes, checksums)


def write_export(path: Path, export: Export, *, overwrite: bool = False) -> None:
    """Write `export` to `path` atomically, with permissions that let only the file's owner read it."""
    if not export.sessions:
        raise SpromptsError(NO_SESSIONS_MESSAGE)
    with create_file_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(_serialize_export(export))


def read_export(path: Path) -> Export:
    """Read an export file, and verify its digest and manifest.

    Tensor shapes depend on the backbone, so `Model.import_sessions` validates those.
    """
    if not path.is_file():
        raise SpromptsError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        # Unlike `safe_open`, `open` reports why a file cannot be read.
        with path.open("rb"), safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _validate_format(path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["sha256"] != _compute_digest(metadata["manifest"], tensors):
            raise SpromptsError(f"{path} is damaged: its contents have changed since it was written.")
        return _parse_export(orjson.loads(metadata["manifest"]), tensors)
    except OSError as error:
        raise SpromptsError(f"Cannot read {path}: {error.strerror or error}.") from None
    except SafetensorError:
        raise SpromptsError(f"{path} is truncated or damaged, or is not a safetensors file.") from None
    except (ValueError, LookupError, TypeError, AttributeError, InvalidNameError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SpromptsError(f"{path} is not a valid export: {cause}.") from None


def _validate_format(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise SpromptsError(f"{path} is a safetensors file, but not an export of sessions.")
    if metadata["version"] != VERSION:
        raise SpromptsError(
            f"{path} has the format version {metadata['version'][:20]}, and this sprompts reads {VERSION}; "
            "upgrade it."
        )


def _serialize_export(export: Export) -> bytes:
    tensors: dict[str, np.ndarray] = {}
    entries = []
    for index, (session_id, session) in enumerate(export.sessions.items()):
        entries.append(
            {
                "id": session_id,
                "domain": session.domain,
                "classes": session.classes,
                "samples": session.sample_count,
                "details": session.details.to_json(),
                "ancestors": session.ancestors,
            }
        )
        for group, content in (("tensors", session.tensors), ("statistics", session.statistics)):
            for name, tensor in safetensors.numpy.load(content).items():
                tensors[f"{index}/{group}/{name}"] = tensor
    manifest = {"identity": export.identity.to_json(), "sessions": entries}
    manifest_text = orjson.dumps(manifest, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "manifest": manifest_text,
        "sha256": _compute_digest(manifest_text, tensors),
    }
    return safetensors.numpy.save(tensors, metadata)


def _compute_digest(manifest_text: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest_text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(orjson.dumps([name, tensor.dtype.name, tensor.shape]) + tensor.tobytes())
    return digest.hexdigest()


def _parse_export(manifest: Any, tensors: Mapping[str, np.ndarray]) -> Export:
    tensors_by_prefix: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for full_name, tensor in tensors.items():
        prefix, _, name = full_name.rpartition("/")
        tensors_by_prefix[prefix][name] = tensor
    entries = manifest["sessions"]
    sessions = {
        entry["id"]: _parse_session(
            entry,
            tensors=safetensors.numpy.save(tensors_by_prefix[f"{index}/tensors"]),
            statistics=safetensors.numpy.save(tensors_by_prefix[f"{index}/statistics"]),
        )
        for index, entry in enumerate(entries)
    }
    domain_keys = {get_name_key(session.domain) for session in sessions.values()}
    if not entries or len(domain_keys) != len(entries):
        raise ValueError("it needs one session for each domain, each with a unique id")
    return Export(ModelIdentity.from_json(manifest["identity"]), sessions)


def _parse_session(entry: Any, tensors: bytes, statistics: bytes) -> Session:
    domain = normalize_name(entry["domain"])
    classes = tuple(map(normalize_name, entry["classes"]))
    if len(set(map(get_name_key, classes))) != len(classes):
        raise ValueError(f"a class of {domain} is repeated")
    details = SessionDetails.from_json(entry["details"])
    if details.normal_class not in (None, *classes):
        raise ValueError(f"the normal class of {domain} is none of its classes")
    integers = (entry["id"], entry["samples"], details.total_sample_count)
    if not all(type(value) is int and 0 < value < 2**31 for value in integers):
        raise ValueError(f"the id and the sample counts of {domain} must be positive 32-bit integers")
    return Session(
        domain=domain,
        classes=classes,
        sample_count=entry["samples"],
        details=details,
        tensors=tensors,
        statistics=statistics,
        ancestors=tuple(map(str, entry["ancestors"])),
    )
