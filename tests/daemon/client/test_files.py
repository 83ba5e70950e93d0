"""Sending and classifying image files, as the `send` and `ask` commands do."""

from functools import partial

import pytest
from confluent_kafka.admin import NewTopic

from sprompts.daemon.client.batches import compute_batch_name
from sprompts.daemon.client.files import classify_files, send_files
from sprompts.daemon.messages import Answer
from sprompts.daemon.operations.wait_reason import get_wait_reason
from sprompts.data.labeled_files import list_labeled_files
from sprompts.errors import SpromptsError


@pytest.fixture
def files(harness, tmp_path):
    for index in range(24):
        path = tmp_path / "images" / "ab"[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(harness.create_png(20 + index))
    return list_labeled_files(tmp_path / "images")


def test_sending_again_completes_an_interrupted_batch(harness, files):
    def interrupt_halfway(stage, fraction):
        if stage == "Sending" and fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        send_files(harness.build_settings(), files, "night", progress=interrupt_halfway)
    with harness.create_daemon(roles=["ingest"]):
        harness.wait_until(harness.list_batches)
        sent = send_files(harness.build_settings(), files, "night", fresh=True)
        harness.wait_until(lambda: harness.list_batches()[0].status == "complete")
    [batch] = harness.list_batches()
    assert (batch.name, batch.sample_count, batch.fresh) == (sent.batch, 24, True)


def test_batch_name_depends_on_images_and_labels_but_not_on_order(files):
    name = compute_batch_name(files)
    assert compute_batch_name(files[::-1]) == name
    assert compute_batch_name([files[0]._replace(label="z"), *files[1:]]) != name
    files[0].path.write_bytes(files[0].path.read_bytes()[::-1])
    assert compute_batch_name(files) != name


def test_image_over_the_topic_limit_is_rejected_before_anything_is_sent(harness, files):
    topic = f"{harness.prefix}.train"
    harness.admin.create_topics([NewTopic(topic, 6, config={"max.message.bytes": "50000"})])[topic].result(30)
    files[-1].path.write_bytes(bytes(50_000))
    with pytest.raises(SpromptsError, match=r"50,000 bytes, and the limit .* is 49,\d+; pass --uris"):
        send_files(harness.build_settings(), files, "night", progress=pytest.fail)


def test_classify_files_yields_one_response_per_file_in_order(harness, trained_model, files, tmp_path):
    (tmp_path / "large").write_bytes(bytes(17 << 20))
    (tmp_path / "photo").write_bytes(harness.create_png() + bytes(8 << 20))
    paths = [files[0].path, tmp_path / "missing", tmp_path / "large", tmp_path / "photo", files[0].path]
    with harness.create_daemon(trained_model, ["predict"]):
        responses = list(classify_files(harness.build_settings(), paths))
    assert [response.id for response in responses] == list(map(str, paths))
    labels = [response.label if isinstance(response, Answer) else None for response in responses]
    assert labels == ["a", None, None, "a", "a"]
    assert "--uris" in responses[2].error


def test_timeout_error_includes_the_wait_reason(harness, stub_model, files):
    settings = harness.build_settings()

    def classify_one_file():
        get_reason = partial(get_wait_reason, settings)
        return list(classify_files(settings, [files[0].path], timeout=0.2, get_wait_reason=get_reason))

    with pytest.raises(SpromptsError, match="sprompts serve"):
        classify_one_file()
    with (
        harness.create_daemon(stub_model, ["predict"]),
        pytest.raises(SpromptsError, match="No session is active"),
    ):
        classify_one_file()
