"""Measures the accuracy of detecting a small red square near the edge of a 1920 x 1080 frame.

    python benchmarks/small_cue.py DATA/pacs/photo 24 32 48 64

The numbers are the square's sizes in pixels. Each frame has a different photo as its background, so the
background carries no information about the class.
"""

import io
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from PIL import Image

from sprompts.core.session import Sample
from sprompts.data.labeled_files import LabeledFile, list_labeled_files
from sprompts.evaluation.runners.routing_ablations import require_predictions
from sprompts.model import Model

FRAME_WIDTH = 1920
FRAME_HEIGHT = 1080
MAX_EDGE_DISTANCE = 100


def create_frames(photos: Sequence[LabeledFile], square_size: int) -> list[Sample]:
    """Return a JPEG frame for each of `photos`. Every second one has a square and the label "defect"."""
    rng = random.Random(0)
    samples = []
    for index, photo in enumerate(photos):
        frame = Image.open(photo.path).convert("RGB").resize((FRAME_WIDTH, FRAME_HEIGHT))
        has_square = index % 2 == 1
        if has_square:
            edge_distance = rng.randrange(MAX_EDGE_DISTANCE)
            top = rng.randrange(FRAME_HEIGHT - square_size)
            left = rng.choice([edge_distance, FRAME_WIDTH - square_size - edge_distance])
            frame.paste("red", (left, top, left + square_size, top + square_size))
        buffer = io.BytesIO()
        frame.save(buffer, "JPEG", quality=90)
        samples.append(Sample(buffer.getvalue(), "defect" if has_square else "ok"))
    return samples


def main(domain_directory: Path, square_sizes: Sequence[int]) -> None:
    model = Model()
    for square_size in square_sizes:
        train_samples = create_frames(list_labeled_files(domain_directory / "train"), square_size)
        test_samples = create_frames(list_labeled_files(domain_directory / "test"), square_size)
        session = model.train_session("line", train_samples)
        model.activate_sessions({1: session})
        predictions = require_predictions(model.predict([sample.image for sample in test_samples]))
        accuracy = fmean(
            prediction.label == sample.label
            for prediction, sample in zip(predictions, test_samples, strict=True)
        )
        print(
            f"{square_size} px: {accuracy:.1%} of {len(test_samples)} frames",
            session.details.to_json(),
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(size) for size in sys.argv[2:]])
