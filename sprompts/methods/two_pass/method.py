"""S-Prompts as published (Wang, Huang and Hong, 2022): an unprompted pass to route, then a prompted pass."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.loading import Backbone
from sprompts.backbones.vit import ImageEncoder
from sprompts.core.options import Options
from sprompts.data.center_crop import load_center_crop
from sprompts.data.loaded_image import LoadedImage
from sprompts.errors import SpromptsError
from sprompts.hardware.upload import upload_pixels
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.encoder import Encoding, ImagePreparer
from sprompts.inference.head import Head
from sprompts.inference.session_weights import ResolutionLayout, SessionLayout, SessionWeights
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.methods.base import Method
from sprompts.training import ridge
from sprompts.training.context import EncodedSamples, TrainingContext, TrainingResult
from sprompts.training.grouping import find_groups
from sprompts.training.tensor_store import TensorStore
from sprompts.training.transforms import CropTransforms

PROMPT_LENGTH = 10
CONTEXT_LENGTH = 16
EPOCHS = 10
LEARNING_RATE = 0.01
MOMENTUM = 0.9
WEIGHT_DECAY = 2e-4
MIN_TRAIN_BATCH_SIZE = 16
MAX_TRAIN_BATCH_SIZE = 128
MAX_MICRO_BATCH_SIZE = 32
"""The number of images whose activations are in memory at once, at about 100 MB each in fp32."""
MIN_STEPS_PER_EPOCH = 32
"""The paper's batch size of 128 would give a few hundred images too few steps."""
TRAINING_PROGRESS_RANGE = (0.05, 0.95)
"""The range of the overall progress that the epochs cover."""


class TwoPassConfig(NamedTuple):
    """Hyperparameters that only evaluation changes."""

    prompt_length: int = PROMPT_LENGTH
    """The number of tokens in the image prompt."""
    context_length: int = CONTEXT_LENGTH
    """The number of tokens in the language prompt."""
    train_batch_size: int | None = None
    """None selects `get_train_batch_size`."""


DEFAULT_CONFIG = TwoPassConfig()


class TrainableClassifier(NamedTuple):
    """Trainable tensors, and the differentiable function that builds a head from their current values."""

    parameters: list[Tensor]
    build_head: Callable[[], Head]


class DecodedSamples(NamedTuple):
    """The decoded images of a batch, by sample index."""

    frames: TensorStore
    """The whole images. Empty unless training takes random crops."""
    center_crops: TensorStore


def get_train_batch_size(sample_count: int) -> int:
    """Return the number of images in one optimizer step."""
    return min(MAX_TRAIN_BATCH_SIZE, max(MIN_TRAIN_BATCH_SIZE, sample_count // MIN_STEPS_PER_EPOCH))


class TwoPass(Method):
    """The base of `s-liprompts` and `s-iprompts`, which differ in their features and their classifier.

    Args:
        backbone: The frozen encoders.
        options: The training options.
        config: The prompt lengths and the training batch size.
        image_encoder: Runs every pass of the ViT. The default is `backbone.vit`.
    """

    def __init__(
        self,
        backbone: Backbone,
        options: Options,
        *,
        config: TwoPassConfig = DEFAULT_CONFIG,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        super().__init__(backbone, options)
        self.config = config
        self.image_encoder: ImageEncoder = self.vit if image_encoder is None else image_encoder
        self.transforms = CropTransforms(self.vit.preprocessing, mirror=bool(options.mirror))
        self.resolution = self.vit.preprocessing.resolution

    @abstractmethod
    def project_features(self, class_tokens: Tensor) -> Tensor:
        """Map the ViT's `class_tokens` [images, width] to the features that the classifier reads."""

    @abstractmethod
    def create_classifier(self, context: TrainingContext) -> TrainableClassifier:
        """Return an untrained classifier for `context.classes`."""

    def create_prompt(self, context: TrainingContext) -> Tensor:
        """Return a random, trainable image prompt, [prompt length, width]."""
        bound = self.vit.width**-0.5
        prompt = torch.empty(self.config.prompt_length, self.vit.width)
        return context.create_parameter(prompt.uniform_(-bound, bound, generator=context.generator))

    def describe_preprocessing(self) -> str:
        return f"centre crop at {self.resolution} px"  # Stored identities have this spelling.

    def get_session_layout(self) -> SessionLayout:
        width = self.project_features(torch.ones(1, self.vit.width, device=self.device)).shape[1]
        prompt_shapes = {(self.config.prompt_length, self.vit.width)}
        return SessionLayout(
            resolutions={self.resolution: ResolutionLayout(self.resolution, prompt_shapes)},
            centroid_width=width,
            head_widths={width},
        )

    def get_image_preparer(self, snapshot: RevisionSnapshot) -> ImagePreparer:
        return partial(
            load_center_crop, resolution=self.resolution, crop_fraction=self.vit.preprocessing.crop_fraction
        )

    def select_routing_resolution(self, image: LoadedImage, snapshot: RevisionSnapshot) -> int:
        return self.resolution

    def start_pass(self, pixels: Tensor) -> Tensor:
        return pixels

    def get_routing_features(self, state: Tensor, resolution: int) -> Tensor:
        return F.normalize(self._compute_features(state, None), dim=-1)

    def finish_pass(
        self, state: Tensor, resolution: int, prompts: Tensor | None, with_patches: bool
    ) -> Encoding:
        return Encoding(self._compute_features(state, prompts))

    def compute_routing_features(self, context: TrainingContext) -> Tensor:
        images = map(context.read_image, range(len(context)))
        batches = self.prefetch_batches(self.transforms.decode_center_crop, images)
        return torch.cat(
            [
                self.get_routing_features(upload_pixels(batch, self.device), self.resolution).cpu()
                for batch in batches
            ]
        )

    def train_session(self, context: TrainingContext) -> TrainingResult:
        if context.normal_index is not None:
            raise SpromptsError(f"A `normal` class needs the method one-pass, not {self.options.method}.")
        parent = context.parent
        batch_size = context.reduce_batch_size(self.batch_size)
        epochs_start, epochs_end = TRAINING_PROGRESS_RANGE
        with self.decode_samples(context) as decoded:
            routing_features = torch.cat(
                [
                    self.get_routing_features(decoded.center_crops.stack_rows(indices), self.resolution).cpu()
                    for indices in context.iterate_batches(range(len(context)), batch_size, (0, epochs_start))
                ]
            )
            groups = find_groups(routing_features, context.labels, context.group_names)
            centroids = context.fit_routing_centroids(
                routing_features[context.stratified_indices], self.resolution
            )
            if parent:
                # The paper trains each domain once. A later batch keeps the parent's prompt, because the
                # parent's statistics were computed with it.
                prompt = parent.prompts
                head = parent.head
            else:
                prompt, head = self.train_prompt(
                    context, decoded, self.create_prompt(context), self.create_classifier(context)
                )

            def encode_batches(indices: list[int]) -> Iterator[Tensor]:
                for batch in context.iterate_batches(indices, batch_size, (epochs_end, epochs_end)):
                    yield self._compute_features(decoded.center_crops.stack_rows(batch), prompt)

            features = torch.cat(list(encode_batches(context.fit_indices)))
            samples = context.collect_samples(features, groups, context.parent_statistics, encode_batches)

        fit = _fit_ridge_head(context, samples)
        head_predictions = head(samples.features).argmax(1)
        if parent is None:
            unprompted_features = routing_features[context.fit_indices].to(self.device)
            held_out_predictions = _estimate_held_out_predictions(
                unprompted_features, samples, head_predictions, len(context.classes)
            )
        elif context.is_representative or context.has_new_classes:
            head = fit.head
            held_out_predictions = fit.get_held_out_predictions()
        else:
            held_out_predictions = head_predictions  # The parent's head is kept, and never saw this batch.
        return TrainingResult(
            weights=SessionWeights(
                resolution=self.resolution,
                prompts=prompt,
                head=head,
                head_config=fit.config,
                routing_centroids={self.resolution: centroids},
            ),
            statistics=samples.compute_total_statistics(),
            validation_rows=context.build_validation_rows(
                held_out_predictions, head_predictions if parent else None, samples.groups
            ),
        )

    @contextmanager
    def decode_samples(self, context: TrainingContext) -> Iterator[DecodedSamples]:
        """Decode each image of `context` once, into stores that last for the `with` block."""
        images = map(context.read_image, range(len(context)))
        batch_size = context.reduce_batch_size(self.batch_size)
        needs_frames = self.options.augment and not context.parent
        with (
            TensorStore(self.options.scratch, self.device) as frames,
            TensorStore(self.options.scratch, self.device) as center_crops,
        ):
            for batch in self.prefetch_batches(
                self.transforms.decode_frame_and_center_crop, images, batch_size
            ):
                context.report_progress(0)  # Allows cancellation.
                if needs_frames:
                    for frame, _ in batch:
                        frames.extend(torch.tensor(frame)[None])
                center_crops.extend(upload_pixels([center_crop for _, center_crop in batch], self.device))
            yield DecodedSamples(frames, center_crops)

    def train_prompt(
        self,
        context: TrainingContext,
        decoded: DecodedSamples,
        prompt: Tensor,
        classifier: TrainableClassifier,
    ) -> tuple[Tensor, Head]:
        """Train `prompt` and `classifier` in place. Return the prompt and the head in their stored dtypes.

        Raises:
            SpromptsError: `options.epochs` is less than 1.
        """
        epochs = EPOCHS if self.options.epochs is None else self.options.epochs
        if epochs < 1:
            raise SpromptsError(f"Method {self.options.method} needs at least one epoch.")
        batch_size = self.config.train_batch_size or get_train_batch_size(len(context))
        micro_batch_size = context.reduce_batch_size(min(self.batch_size, MAX_MICRO_BATCH_SIZE))
        step_count = epochs * math.ceil(len(context) / batch_size)
        optimizer = torch.optim.SGD(
            [prompt, *classifier.parameters],
            lr=self.options.learning_rate or LEARNING_RATE,
            momentum=MOMENTUM,
            weight_decay=WEIGHT_DECAY,
        )
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
        report_progress = context.create_stage_reporter(*TRAINING_PROGRESS_RANGE)
        for _ in range(epochs):
            for batch in torch.randperm(len(context), generator=context.generator).split(batch_size):
                progress = scheduler.last_epoch / step_count
                report_progress(progress)
                # Micro-batches bound the memory. Their gradients accumulate in a detached copy of the head,
                # so that one backward pass through the text encoder serves the whole batch.
                head = classifier.build_head()
                detached_head = Head(
                    context.create_parameter(head.weight), context.create_parameter(head.bias)
                )
                for indices in batch.split(micro_batch_size):
                    pixels = self._load_training_pixels(indices.tolist(), decoded, context.generator)
                    logits = detached_head(self._compute_features(pixels, prompt))
                    loss = F.cross_entropy(logits, context.labels[indices].to(self.device), reduction="sum")
                    (loss / len(batch)).backward()
                    report_progress(progress)
                _backpropagate_head(head, detached_head)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        head = classifier.build_head()
        return prompt.detach().half(), Head(head.weight.detach().half(), head.bias.detach())

    def _load_training_pixels(
        self, indices: list[int], decoded: DecodedSamples, generator: torch.Generator
    ) -> Tensor:
        if not self.options.augment:
            return decoded.center_crops.stack_rows(indices)
        crops = [self.transforms.sample_random_crop(decoded.frames[index], generator) for index in indices]
        return torch.stack(crops)

    def _compute_features(self, pixels: Tensor, prompt: Tensor | None) -> Tensor:
        return self.project_features(self.image_encoder(pixels, prompt))


def _backpropagate_head(head: Head, detached_head: Head) -> None:
    """Propagate the gradients of `detached_head` through the trainable tensors of `head`."""
    indices = [index for index, tensor in enumerate(head) if tensor.requires_grad]
    torch.autograd.backward(
        [head[index] for index in indices], [detached_head[index].grad for index in indices]
    )


def _fit_ridge_head(context: TrainingContext, samples: EncodedSamples) -> ridge.RidgeFit:
    """Fit a ridge head, with the parent's configuration if the batch is not representative."""
    if context.parent and not context.is_representative:
        return samples.fit_head([context.parent.head_config], select_config=False)
    return samples.fit_head(ridge.list_head_configs([samples.features.shape[1]], include_zero_shot=False))


def _estimate_held_out_predictions(
    unprompted_features: Tensor, samples: EncodedSamples, training_predictions: Tensor, class_count: int
) -> Tensor:
    """Estimate a new session's held-out predictions without training it a second time.

    The estimate is the held-out predictions of a ridge head on `unprompted_features`, which do not
    depend on the labels. The session's own `training_predictions` are returned instead if they are worse.
    """
    labels = samples.labels
    width = unprompted_features.shape[1]
    empty_statistics = ClassStatistics.create_empty(class_count, width, unprompted_features.device)
    configs = ridge.list_head_configs([width], include_zero_shot=False)
    fit = ridge.fit_head(unprompted_features, labels, empty_statistics, configs, groups=samples.groups)
    sample_weights = 1 / labels.bincount()[labels]
    return min(
        fit.get_held_out_predictions(),
        training_predictions.where(fit.valid_mask, ridge.NO_PREDICTION),
        key=lambda predictions: float(sample_weights[predictions == labels].sum()),
    )
