"""Measures how well an unlearned domain is detected, by leaving out each domain of a dataset in turn.

    python benchmarks/novelty.py DATA/pacs [BACKBONE]

The AUROC is that of the `novelty` field, between the test images of the omitted domain and those of the other
domains. Streams are sampled with replacement from the predictions for those images, and are passed to the
daemon's detector. A steady stream of 10,000 messages therefore repeats fewer images, in random order.
"""

import math
import random
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median

from scoring import predict_files
from sklearn.metrics import roc_auc_score

from sprompts.core.options import Options
from sprompts.core.prediction import Prediction
from sprompts.core.session import Session
from sprompts.data.labeled_files import DomainFiles, FileSamples, list_domain_files
from sprompts.model import Model
from sprompts.monitors.novelty import NoveltyDetector, SessionNoveltyState

STREAM_COUNT = 20
STEADY_STREAM_LENGTH = 10_000
MAX_DETECTION_DELAY = 5_000
# Pairs of the number of steady messages before the omitted domain appears, and its fraction of the traffic.
SHIFT_SCENARIOS = ((1_000, 1.0), (0, 1.0), (1_000, 0.5), (1_000, 0.25))


def main(dataset_root: Path, backbone: str | None = None) -> None:
    model = Model(Options(backbone=backbone))
    domains = dict(enumerate(list_domain_files(dataset_root), start=1))
    sessions = {
        session_id: model.train_session(domain.name, FileSamples(domain.train))
        for session_id, domain in domains.items()
    }
    model.activate_sessions(sessions)
    full_predictions = {
        session_id: predict_files(model, domain.test) for session_id, domain in domains.items()
    }

    aurocs = []
    for omitted_id, omitted_domain in domains.items():
        active_sessions = {
            session_id: session for session_id, session in sessions.items() if session_id != omitted_id
        }
        model.activate_sessions(active_sessions)
        predictions_by_domain = {
            session_id: update_predictions(model, domain, full_predictions[session_id], omitted_id)
            for session_id, domain in domains.items()
        }
        unseen = predictions_by_domain.pop(omitted_id)
        seen = [prediction for predictions in predictions_by_domain.values() for prediction in predictions]
        is_unseen = [False] * len(seen) + [True] * len(unseen)
        aurocs.append(roc_auc_score(is_unseen, [prediction.novelty for prediction in seen + unseen]))
        print(
            f"without {omitted_domain.name}: AUROC {aurocs[-1]:.3f}; "
            f"novel: {fmean(prediction.novel for prediction in unseen):.1%} of its {len(unseen)} images, "
            f"{fmean(prediction.novel for prediction in seen):.1%} of the other {len(seen)}"
        )
        print_detector_results(active_sessions, seen, unseen)
    print(f"mean AUROC {fmean(aurocs):.3f}")


def update_predictions(
    model: Model, domain: DomainFiles, full_predictions: Sequence[Prediction], omitted_id: int
) -> list[Prediction]:
    """Return the predictions for the test images of `domain` without the session `omitted_id`, unordered.

    Only the images that `full_predictions` routed to that session are predicted again, so that no image is
    encoded more than twice.
    """
    unchanged_predictions = []
    rerouted_files = []
    for file, prediction in zip(domain.test, full_predictions, strict=True):
        if prediction.session == omitted_id:
            rerouted_files.append(file)
        else:
            unchanged_predictions.append(prediction)
    return unchanged_predictions + predict_files(model, rerouted_files)


def find_alarm_positions(sessions: Mapping[int, Session], stream: Iterable[Prediction]) -> list[int]:
    """Return the 1-based positions in `stream` at which a new detector raises an alarm."""
    session_states = {
        session_id: SessionNoveltyState.create(session.sample_count)
        for session_id, session in sessions.items()
    }
    detector = NoveltyDetector(session_states)
    return [
        position
        for position, prediction in enumerate(stream, start=1)
        if detector.update(prediction.session or 0, prediction.novel)
    ]


def print_detector_results(
    sessions: Mapping[int, Session], seen: Sequence[Prediction], unseen: Sequence[Prediction]
) -> None:
    """Print the false alarms on streams of `seen`, and the detection delays on streams that add `unseen`."""
    rng = random.Random(0)
    steady_streams = (rng.choices(seen, k=STEADY_STREAM_LENGTH) for _ in range(STREAM_COUNT))
    false_alarm_count = sum(len(find_alarm_positions(sessions, stream)) for stream in steady_streams)
    print(
        f"  false alarms: {false_alarm_count} in {STREAM_COUNT} streams "
        f"of {STEADY_STREAM_LENGTH:,} steady messages"
    )
    for warmup_length, unseen_fraction in SHIFT_SCENARIOS:
        delays = []
        for _ in range(STREAM_COUNT):
            shifted_stream = [
                rng.choice(unseen if rng.random() < unseen_fraction else seen)
                for _ in range(MAX_DETECTION_DELAY)
            ]
            positions = find_alarm_positions(sessions, rng.choices(seen, k=warmup_length) + shifted_stream)
            alarm_delays = (position - warmup_length for position in positions if position > warmup_length)
            delays.append(next(alarm_delays, math.inf))
        print(
            f"  messages before the alarm, as {unseen_fraction:.0%} of the traffic "
            f"after {warmup_length:,} steady ones: median {median(delays):g}, max {max(delays):g} "
            f"(inf: no alarm in {MAX_DETECTION_DELAY:,})",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
