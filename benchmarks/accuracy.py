"""The accuracy studies of docs/benchmarks.md that `sprompts evaluate` does not cover.

    python benchmarks/accuracy.py STUDY DATA/pacs

STUDY is one of:

- `frozen`: zero-shot CLIP, and ridge regression on the frozen backbone's class token, with the domain given.
- `scarce`: training on 5 and on 20 images per class.
- `stragglers`: a second batch that consists of 20 images of one class.
- `unseen`: each domain in turn is left out, and classified by the other domains' sessions.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from scoring import compute_accuracy, predict_files
from sklearn.linear_model import RidgeClassifierCV

from sprompts.backbones.loading import load_backbone
from sprompts.core.options import CLIP_B16
from sprompts.data.images import decode_image
from sprompts.data.labeled_files import DomainFiles, FileSamples, LabeledFile, list_domain_files
from sprompts.hardware.device import select_hardware
from sprompts.model import Model

LATE_IMAGE_COUNT = 20
IMAGES_PER_CLASS = (5, 20)


def evaluate_frozen_backbone(domains: Sequence[DomainFiles]) -> None:
    """Print each domain's zero-shot accuracy for two prompt templates, and its ridge accuracy."""
    backbone = load_backbone(CLIP_B16, select_hardware(allow_int8=False))
    device = backbone.vit.hardware.device
    text_encoder = backbone.text_encoder
    assert text_encoder is not None

    def encode_files(files: Sequence[LabeledFile]) -> torch.Tensor:
        images = [np.asarray(decode_image(file.path.read_bytes()).resize((224, 224))) for file in files]
        pixels = torch.tensor(np.stack(images))
        return torch.cat([backbone.vit(batch.to(device)) for batch in pixels.split(8)])

    for domain in domains:
        train_labels = [file.label for file in domain.train]
        test_labels = np.array([file.label for file in domain.test])
        classes = sorted(set(train_labels))
        test_features = encode_files(domain.test)

        # The second template suits digits. To be fair to the baseline, the docs report the better result.
        digit_prompts = [f'a photo of the number: "{label}".' for label in classes]
        projected_features = text_encoder.project_image_features(test_features)
        zero_shot_accuracies = []
        for embeddings in (
            text_encoder.get_class_embeddings(classes),
            text_encoder.encode_texts(digit_prompts),
        ):
            class_indices = (projected_features @ embeddings.T).argmax(1).cpu().numpy()
            zero_shot_accuracies.append(fmean(np.array(classes)[class_indices] == test_labels))

        ridge = RidgeClassifierCV(np.logspace(-1, 5, 13))
        ridge.fit(encode_files(domain.train).cpu().double().numpy(), train_labels)
        ridge_accuracy = ridge.score(test_features.cpu().numpy(), test_labels)
        print(domain.name, "zero-shot", zero_shot_accuracies, "ridge", ridge_accuracy, flush=True)


def evaluate_small_batches(domains: Sequence[DomainFiles]) -> None:
    """Print the mean accuracy over `domains` for each of IMAGES_PER_CLASS."""
    model = Model()
    for image_count in IMAGES_PER_CLASS:
        sessions = {}
        for session_id, domain in enumerate(domains):
            files = []
            for class_files in group_by_class(domain.train):
                files += class_files[:image_count]
            sessions[session_id] = model.train_session(domain.name, FileSamples(files))
        model.activate_sessions(sessions)
        print(image_count, fmean(compute_test_accuracy(model, domain) for domain in domains), flush=True)


def evaluate_late_images(domains: Sequence[DomainFiles]) -> None:
    """Print the second domain's accuracy before and after a batch of LATE_IMAGE_COUNT images of one class."""
    model = Model()
    domain = domains[1]
    late_files = group_by_class(domain.train)[0][::2][:LATE_IMAGE_COUNT]
    early_files = [file for file in domain.train if file not in late_files]
    parent = model.train_session(domain.name, FileSamples(early_files))
    child = model.train_session("", FileSamples(late_files), parent=parent)
    for timing, session in {"before": parent, "after": child}.items():
        model.activate_sessions({1: session})
        accuracy = compute_test_accuracy(model, domain)
        print(domain.name, timing, len(late_files), "late images", accuracy, flush=True)


def evaluate_unseen_domains(domains: Sequence[DomainFiles]) -> None:
    """Print each domain's accuracy without its session: by the nearest session, and by the served mixture."""
    model = Model()
    sessions = {
        session_id: model.train_session(domain.name, FileSamples(domain.train))
        for session_id, domain in enumerate(domains)
    }
    for omitted_id, domain in enumerate(domains):
        model.activate_sessions(
            {session_id: session for session_id, session in sessions.items() if session_id != omitted_id}
        )
        mixture_predictions = predict_files(model, domain.test)
        # A request that names a domain is served by that domain's session alone.
        nearest_domains = [prediction.domain for prediction in mixture_predictions]
        nearest_predictions = predict_files(model, domain.test, nearest_domains)
        nearest_accuracy = compute_accuracy(nearest_predictions, domain.test)
        mixture_accuracy = compute_accuracy(mixture_predictions, domain.test)
        print(domain.name, "nearest session", nearest_accuracy, "mixture", mixture_accuracy, flush=True)


def group_by_class(files: Sequence[LabeledFile]) -> list[list[LabeledFile]]:
    files_by_label = defaultdict(list)
    for file in files:
        files_by_label[file.label].append(file)
    return list(files_by_label.values())


def compute_test_accuracy(model: Model, domain: DomainFiles) -> float:
    return compute_accuracy(predict_files(model, domain.test), domain.test)


STUDIES = {
    "frozen": evaluate_frozen_backbone,
    "scarce": evaluate_small_batches,
    "stragglers": evaluate_late_images,
    "unseen": evaluate_unseen_domains,
}

if __name__ == "__main__":
    run_study = STUDIES[sys.argv[1]]
    run_study(list_domain_files(Path(sys.argv[2])))
