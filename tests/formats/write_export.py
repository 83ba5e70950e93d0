"""Writes `export-VERSION.safetensors` in the current format, and `export-VERSION.json`, its predictions.

    PYTHONPATH=tests python tests/formats/write_export.py

Run it once for each release that changes the format. It never overwrites a stored export.
"""

import itertools
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from fixtures.frozen_backbone import CLASS_COLORS, create_image, create_query_images, write_backbone

from sprompts import Model
from sprompts.core import export

TWO_CLASSES = ("ok", "Défaut")


def create_samples(domain, numbers, labels=TWO_CLASSES, square_size=10):
    return [
        (create_image(domain, label, number, square_size), label)
        for number, label in zip(numbers, itertools.cycle(labels))
    ]


def write_export(output_path):
    with tempfile.TemporaryDirectory() as directory:
        backbone = write_backbone(Path(directory, "backbone"))
        model = Model(backbone=backbone, device="cpu", precision="fp32", epochs=20)
    model.identity = replace(model.identity, backbone="frozen")  # Instead of a temporary path.
    model.learn("day", create_samples("day", range(40)))
    # Small squares are hard enough that tuned prompts improve the accuracy and are kept.
    model.learn("night", create_samples("night", range(40, 440), square_size=3))
    model.learn("day", create_samples("day", range(440, 470), labels=CLASS_COLORS))
    model.save(output_path)
    lines = []
    for prediction in model.predict(create_query_images()):
        scores = {label: round(score, 5) for label, score in prediction.top}
        lines.append(json.dumps([prediction.domain, round(prediction.novelty, 5), scores]))
    output_path.with_suffix(".json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


def main():
    output_path = Path(__file__).with_name(f"export-{export.VERSION}.safetensors")
    if output_path.exists():
        raise SystemExit(f"{output_path.name} already exists.")
    write_export(output_path)


if __name__ == "__main__":
    main()
