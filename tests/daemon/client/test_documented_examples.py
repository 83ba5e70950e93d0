"""Runs the examples of docs/python.md verbatim, on a tiny backbone."""

import io
import re
from pathlib import Path

import pytest
from PIL import Image

from sprompts.core import options

DOCUMENT_PATH = Path(__file__).resolve().parents[3] / "docs" / "python.md"
MODEL_EXAMPLE, *CLIENT_EXAMPLES = re.findall(r"```python\n(.*?)```", DOCUMENT_PATH.read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def _example_files(tmp_path, monkeypatch, make_samples, tiny_clip):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(options, "DEFAULT_BACKBONE", tiny_clip)
    for domain_index, domain in enumerate(["night", "day"]):
        for index, (image, label, _) in enumerate(make_samples(domain_index, 12, ("ok", "scratched"))):
            Path("photos", domain, label).mkdir(parents=True, exist_ok=True)
            Path("photos", domain, label, f"{index}.png").write_bytes(image)
    Image.open(io.BytesIO(make_samples(0, 1, seed=1)[1].image)).save("frame.jpg", quality=95)


def test_model_example(capsys):
    namespace = {}
    exec(MODEL_EXAMPLE, namespace)
    assert capsys.readouterr().out == "scratched night\nTrue\n"
    # The example's only list holds the predictions for two images.
    [predictions] = [value for value in namespace.values() if isinstance(value, list)]
    assert [prediction.label for prediction in predictions] == ["scratched"] * 2


def test_client_examples(harness, monkeypatch, capsys):
    monkeypatch.setenv("SPROMPTS_BROKERS", harness.build_settings().brokers)
    monkeypatch.setenv("SPROMPTS_TOPIC_PREFIX", harness.prefix)
    with harness.create_daemon(device="cpu", epochs=0):
        for example in CLIENT_EXAMPLES:
            exec(example, {})
        harness.wait_until(
            lambda: [session.domain for session in harness.list_active_sessions()] == ["night", "day"]
        )
    assert capsys.readouterr().out == "session.activated\nscratched night\ncamera-7/1042 scratched\n"
    assert harness.wait_for_messages("feedback", 1)[0]["label"] == "scratched"
