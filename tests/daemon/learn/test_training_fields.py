"""`group` and `normal`, from each call of the client through Kafka and the buffer to `train_session`."""

import numpy as np
import pytest

from sprompts import Client
from sprompts.storage.batches.operations import retry_batch


@pytest.fixture
def training_options(stub_model, monkeypatch):
    """By domain, the sorted groups and the normal class that `train_session` has received."""
    options_by_domain = {}
    train_session = stub_model.train_session

    def record_options(domain, samples, *, groups, normal, **options):
        assert groups == [sample.group for sample in samples]
        options_by_domain[domain] = (sorted(groups, key=str), normal)
        return train_session(domain, samples, **options)

    monkeypatch.setattr(stub_model, "train_session", record_options)
    return options_by_domain


def test_groups_and_normal_reach_training(harness, stub_model, training_options, tmp_path):
    groups = [*(index // 3 for index in range(9)), None]
    triples = [(harness.create_png(8 + index), 0, group) for index, group in enumerate(groups)]
    rows = ["path,label,group"]
    for index, (image, label, group) in enumerate(triples):
        (tmp_path / f"{index}.png").write_bytes(image)
        rows.append(f"{index}.png,{label},{'' if group is None else group}")
    (tmp_path / "manifest.csv").write_text("\n".join(rows))

    with harness.create_daemon(stub_model, ["ingest", "learn"]), Client(harness.build_settings()) as client:
        client.send("triples", triples, normal=np.int64(0))
        client.send("manifest", tmp_path / "manifest.csv", normal=0)
        for image, label, group in triples:
            client.send_sample("single", image, label, group=group)
        client.complete("single", count=10, normal="0")
        harness.wait_until(lambda: len(harness.list_active_sessions()) == 3)
    expected = ([*"000111222", None], "0")
    assert training_options == dict.fromkeys(["triples", "manifest", "single"], expected)


def test_unknown_normal_class_fails_the_batch_and_keeps_its_images(harness, stub_model, training_options):
    with harness.create_daemon(stub_model, ["ingest", "learn"]):
        harness.send_batch("night", complete=True, normal="good")
        assert "`normal` is 'good', which is no class" in harness.wait_for_event("session.failed")["reason"]
        assert harness.get_batch_states() == {"night": ("failed", 20)}
        retry_batch(harness.registry, "night", normal="a")
        assert harness.wait_for_event("session.activated")["samples"] == 20
    assert training_options == {"night": ([None] * 20, "a")}
