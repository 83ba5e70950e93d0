"""URIs of local files: which can be read, and what an error reveals."""

import os
import threading
import time
from types import SimpleNamespace

import pytest

from sprompts.daemon.ingest import validation
from sprompts.daemon.uris import fetcher, local_store
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.errors import InvalidImageError, InvalidUriError, SpromptsError, StoreUnavailableError

SYMLINK_TARGETS = {
    "in/link": "a b.png",
    "in/escape": "../out",
    "in/dangling": "../out/absent",
    "in/loop": "loop",
    "out/back": "../in",
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A directory tree in which each file contains its own relative path."""
    monkeypatch.setattr(fetcher, "RETRY_DELAYS_SECONDS", (0, 0))
    for path in ("in/a b.png", "in/deep/%41#?*.png", "inner/a.png", "out/secret.png"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(path)
    for link, target in SYMLINK_TARGETS.items():
        (tmp_path / link).symlink_to(target)
    os.mkfifo(tmp_path / "in/pipe")
    return tmp_path


@pytest.fixture
def uri_fetcher(root):
    """A fetcher that may read under `in`, but not under `inner` or `out`."""
    return UriFetcher([f"{root}/in/"])


@pytest.mark.parametrize(
    ("uri_template", "expected_path"),
    [
        ("{}/in/a b.png", "in/a b.png"),
        ("file://{}/in/a%20b.png", "in/a b.png"),
        ("FILE://localhost{}/in/deep/../link", "in/a b.png"),
        ("file:{}/in/./deep//%2541%23%3F*.png", "in/deep/%41#?*.png"),
        ("{}/in/deep/%41#?*.png", "in/deep/%41#?*.png"),
    ],
)
def test_file_under_a_prefix_is_read(root, uri_fetcher, uri_template, expected_path):
    assert uri_fetcher.fetch(uri_template.format(root)) == expected_path.encode()


def test_prefix_may_be_a_symlink(root):
    uri_fetcher = UriFetcher([(root / "out/back").as_uri()])
    assert uri_fetcher.fetch(f"{root}/out/back/link") == b"in/a b.png"
    assert uri_fetcher.fetch(f"{root}/in/link") == b"in/a b.png"


@pytest.mark.parametrize(
    "path",
    [
        "out/secret.png",
        "out/absent.png",
        "inner/a.png",
        "in/../out/secret.png",
        "out/back/link",
        "in/%2e%2e/out/secret.png",
        "in%2F..%2Fout/secret.png",
        "in/escape/secret.png",
        "in/escape/absent",
        "in/dangling",
    ],
)
def test_every_path_outside_the_prefixes_gets_the_same_error(root, uri_fetcher, path):
    with pytest.raises(InvalidUriError) as error_info:
        uri_fetcher.fetch(f"file://{root}/{path}")
    assert str(error_info.value) == local_store.OUTSIDE_PREFIXES_MESSAGE


@pytest.mark.parametrize(
    ("uri_template", "expected_error"),
    [
        ("{}/in/*.png", "No such file"),
        ("{}/in/link::file://{}/out/secret.png", "No such file"),
        ("file://{}/in/%252e%252e/out/secret.png", "No such file"),
        ("{}/in/" + "x" * 300, "too long"),
        ("{}/in/deep", "regular file"),
        ("{}/in/pipe", "regular file"),
        ("{}/in/loop", "regular file"),
        ("file://{}/in/link?password", "query"),
        ("file://{}/in/link%00", "control character"),
        ("simplecache::file://{}/in/link", "is written"),
        ("file://host{}/in/link", "is written"),
        ("memory://{}/in/link", "is written"),
        ("s3://user:password@bucket/a", "is written"),
        ("in/link", "is written"),
        ("s3://bucket{}/in/link", "not under"),
        ("/" * 5000, "4,096"),
    ],
    ids=range(16),
)
def test_invalid_uri_is_rejected_and_not_echoed(root, uri_fetcher, uri_template, expected_error):
    with pytest.raises(InvalidUriError, match=expected_error) as error_info:
        uri_fetcher.fetch(uri_template.format(root, root))
    assert "password" not in str(error_info.value)


def test_nothing_is_read_without_a_valid_prefix(root):
    with pytest.raises(InvalidUriError, match="uri_prefixes"):
        UriFetcher().fetch(f"{root}/in/link")
    with pytest.raises(SpromptsError, match="uri_prefixes is not valid"):
        UriFetcher(["photos"])


@pytest.mark.parametrize(
    ("replaced_path", "target"), [("in/deep", "out"), ("in/deep/secret.png", "out/secret.png")]
)
def test_symlink_created_after_the_check_is_not_followed(
    root, uri_fetcher, monkeypatch, replaced_path, target
):
    (root / "in/deep/secret.png").write_text("harmless")
    read_regular_file = local_store._read_regular_file

    def create_symlink_and_read(real_uri):
        (root / replaced_path).rename(root / "moved")
        (root / replaced_path).symlink_to(root / target)
        return read_regular_file(real_uri)

    monkeypatch.setattr(local_store, "_read_regular_file", create_symlink_and_read)
    with pytest.raises(InvalidUriError):
        uri_fetcher.fetch(f"{root}/in/deep/secret.png")


def test_oversized_file_is_rejected_without_being_read(root, uri_fetcher):
    os.truncate(root / "in/a b.png", 1 << 40)
    with pytest.raises(InvalidImageError, match="64 MiB"):
        uri_fetcher.fetch(f"{root}/in/link")


def test_missing_or_unresponsive_prefix_is_an_outage(root, uri_fetcher, monkeypatch):
    (root / "in").rename(root / "unmounted")
    with pytest.raises(StoreUnavailableError, match="does not exist"):
        uri_fetcher.fetch(f"{root}/in/link")

    release_event = threading.Event()
    monkeypatch.setattr(local_store, "_read_regular_file", lambda real_uri: release_event.wait(60))
    monkeypatch.setattr(fetcher, "READ_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(fetcher, "PROBE_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(StoreUnavailableError, match="timed out"):
        uri_fetcher.fetch(f"{root}/in/link")
    release_event.set()


def test_requests_fail_fast_after_the_outage_timeout(root, uri_fetcher, monkeypatch):
    monkeypatch.setattr(fetcher, "OUTAGE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(fetcher, "OUTAGE_RETRY_SECONDS", 600)
    uri = f"{root}/in/link"
    (root / "in").rename(root / "unmounted")
    with pytest.raises(StoreUnavailableError):
        uri_fetcher.fetch_with_retry(uri, threading.Event())

    # The store has recovered, but is not tried again before OUTAGE_RETRY_SECONDS.
    (root / "unmounted").rename(root / "in")
    with pytest.raises(StoreUnavailableError):
        uri_fetcher.fetch_with_retry(uri, threading.Event())

    real_monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real_monotonic() + 700)
    assert uri_fetcher.fetch_with_retry(uri, threading.Event()) == b"in/a b.png"


def test_ingest_limits_the_fetched_bytes_per_chunk(root, uri_fetcher, unusual_images, monkeypatch):
    image = unusual_images["dot.jpg"][0]
    (root / "in/a b.png").write_bytes(image)
    monkeypatch.setattr(validation, "MAX_CHUNK_BYTES", 2 * len(image))
    headers = [("domain", b"d"), ("label", b"a"), ("uri", f"{root}/in/link".encode())]
    records = [SimpleNamespace(value=None, headers=headers)] * 5
    chunks = list(validation.validate_in_chunks(records, uri_fetcher))
    assert [validated.message.image for chunk in chunks for validated in chunk] == [image] * 5
    assert max(map(len, chunks)) <= 2
