"""`Model`, the one entry point for training and inference in the daemon, the CLI, evaluation and scripts."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, Self, overload

import torch
from torch import Tensor

from sprompts.backbones.loading import Backbone, load_configured_backbone
from sprompts.core.batch_limits import check_batch_size
from sprompts.core.export import Export, compute_session_fingerprint, read_export, write_export
from sprompts.core.identity import describe_mismatch
from sprompts.core.names import (
    convert_to_name,
    deduplicate_names,
    get_name_key,
    normalize_name,
    unwrap_scalar,
)
from sprompts.core.options import MethodName, Options
from sprompts.core.prediction import Prediction
from sprompts.core.progress import FractionCallback
from sprompts.core.session import Sample, Session
from sprompts.core.session_details import SessionDetails
from sprompts.data.labeled_files import FileSamples, list_labeled_files
from sprompts.data.lazy_samples import list_labels_and_groups
from sprompts.data.loaded_image import LoadedImage
from sprompts.data.screening import retry_without_invalid_files
from sprompts.data.sources import (
    PATH_TYPES,
    FilePath,
    ImageSource,
    Label,
    LabeledImages,
    SourceSamples,
    is_single_image,
    list_image_sources,
    read_image_source,
)
from sprompts.errors import InvalidImageError, SpromptsError
from sprompts.hardware.allocator import retain_freed_memory
from sprompts.hardware.device import check_device_process, select_hardware
from sprompts.hardware.openmp import release_openmp_threads
from sprompts.hardware.out_of_memory import retry_on_out_of_memory
from sprompts.hardware.streams import use_training_stream
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.classification import launch_batch
from sprompts.inference.encoder import ImagePreparer
from sprompts.inference.graphs.pass_graphs import PassGraphs
from sprompts.inference.session_weights import SessionWeights
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.inference.zero_shot import ZeroShotClassifier
from sprompts.methods.base import Method
from sprompts.methods.one_pass.method import OnePass
from sprompts.methods.one_pass.prompt_tuning import TRAIN_BATCH_SIZE
from sprompts.methods.two_pass.s_iprompts import SIPrompts
from sprompts.methods.two_pass.s_liprompts import SLiPrompts
from sprompts.training.context import RoutingFeaturesCallback, TrainingContext, TrainingResult
from sprompts.training.grouping import find_groups

METHODS: dict[MethodName, type[Method]] = {
    "one-pass": OnePass,
    "s-liprompts": SLiPrompts,
    "s-iprompts": SIPrompts,
}

type MethodFactory = Callable[[Backbone, Options], Method]


class Model:
    """A frozen backbone and the active sessions. One thread may train while other threads predict.

    Args:
        options: The default is `Options()`.
        method_factory: Constructs the method in place of its class in `METHODS`.
        defer_zero_shot: Load the zero-shot encoders only once an empty set of sessions is activated.
        capture_in_background: No prediction waits for the capture of a CUDA graph, which happens once for
            each batch shape and revision. The program must then never call `torch.cuda.synchronize`.
        **overrides: Fields of `Options`, which replace those in `options`.
    """

    @release_openmp_threads()
    def __init__(
        self,
        options: Options | None = None,
        *,
        method_factory: MethodFactory | None = None,
        defer_zero_shot: bool = False,
        capture_in_background: bool = False,
        **overrides: Any,
    ) -> None:
        overrides = {name: unwrap_scalar(value) for name, value in overrides.items()}
        self.options = options = replace(options or Options(), **overrides)
        method_class = METHODS[options.method]
        hardware = select_hardware(
            options.device, options.precision, allow_int8=method_class.allows_int8(options)
        )
        self.backbone = load_configured_backbone(options, hardware)
        retain_freed_memory()  # After loading, so that its temporary memory has been returned to the system.
        self.method = (method_factory or method_class)(self.backbone, options)
        self.device = hardware.device
        self._process_id = os.getpid()
        self.device_name = hardware.name
        self.batch_size = self.method.batch_size
        self.pixel_loader = self.method.pixel_loader
        self.pass_graphs: PassGraphs | None = None
        """The fast paths on CUDA. A graph would skip whatever Python code a `method_factory` injects."""
        if hardware.is_cuda and method_factory is None:
            create_encoder = partial(method_class, options=options)
            self.pass_graphs = PassGraphs(
                self.method, create_encoder, self.batch_size, capture_in_background=capture_in_background
            )
        self.identity = self.method.get_identity()
        self._layout = self.method.get_session_layout()
        self._snapshot = RevisionSnapshot.from_sessions({}, 0, self.device, self._layout)
        zero_shot_classes = deduplicate_names(map(convert_to_name, options.classes))
        self._zero_shot = ZeroShotClassifier(self.backbone, zero_shot_classes)
        self._zero_shot.set_active(not defer_zero_shot)

    @classmethod
    def load(cls, path: FilePath, **options: Any) -> Self:
        """Return a model with the sessions that `save` or `sprompts sessions export` wrote to `path`.

        The file determines the method, the backbone and the speed, unless `options` overrides them.
        """
        export = read_export(Path(path))
        merged_options: dict[str, Any] = export.identity.get_option_values() | options
        model = cls(defer_zero_shot=True, **merged_options)
        model.import_sessions(export, path)
        return model

    @property
    def snapshot(self) -> RevisionSnapshot:
        """The snapshot of the active sessions."""
        return self._snapshot

    @property
    def sessions(self) -> Mapping[int, Session]:
        """The active sessions, by id."""
        return self._snapshot.sessions

    @property
    def is_ready(self) -> bool:
        """Whether the model can predict, with an active session or zero-shot."""
        return bool(self._snapshot.sessions) or self._zero_shot.is_loaded

    @release_openmp_threads()
    def build_snapshot(self, sessions: Mapping[int, Session], revision: int = 0) -> RevisionSnapshot:
        """Load `sessions`, keyed by id, for `predict(snapshot=...)`. The active sessions do not change.

        A session that is also active is not loaded again.

        Raises:
            CorruptSessionError: A session cannot be loaded.
        """
        check_device_process(self.device, self._process_id)
        return RevisionSnapshot.from_sessions(sessions, revision, self.device, self._layout, self._snapshot)

    @release_openmp_threads()
    def activate_sessions(self, sessions: Mapping[int, Session], revision: int = 0) -> None:
        """Replace the active sessions with `sessions`. If `build_snapshot` raises, nothing changes."""
        self._snapshot = self.build_snapshot(sessions, revision)
        if self.pass_graphs:
            self.pass_graphs.activate_snapshot(self._snapshot)
        # After the swap, so that a failed download does not keep removed sessions active.
        self._zero_shot.set_active(not sessions)

    @release_openmp_threads()
    @torch.inference_mode()
    def probe_backbone(self) -> None:
        """Encode a blank image, which needs no session. Raises if the device fails or the result is NaN."""
        vit = self.backbone.vit
        resolution = vit.reference_grid_size * vit.patch_size
        pixels = torch.zeros(1, resolution, resolution, 3, dtype=torch.uint8, device=self.device)
        if not vit(pixels).isfinite().all():
            raise FloatingPointError("the backbone's output is not finite")

    def prepare_image(self, image: bytes) -> LoadedImage:
        """Decode the image file `image` for a later `predict`, on any thread. Raises `InvalidImageError`."""
        return self.get_image_preparer()(image)

    def get_image_preparer(self) -> ImagePreparer:
        """Return `prepare_image` as a picklable function that imports no torch."""
        return self.method.get_image_preparer(self._snapshot)

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, images: ImageSource, domain: Label | None = None, *, snapshot: RevisionSnapshot | None = None
    ) -> Prediction: ...
    @overload
    def predict(
        self,
        images: Iterable[ImageSource | LoadedImage],
        domain: Label | Sequence[Label | None] | None = None,
        *,
        snapshot: RevisionSnapshot | None = None,
    ) -> list[Prediction | SpromptsError]: ...
    def predict(self, images: Any, domain: Any = None, *, snapshot: RevisionSnapshot | None = None) -> Any:
        """Classify one image, or an iterable of images.

        Args:
            images: Each image is a path, a file's bytes, a binary file, a PIL image, an array or a tensor.
                An array of 4 dimensions is an iterable. An iterable may contain results of `prepare_image`.
            domain: Skips routing and uses this domain's session. One name, or a name or None for each image.
            snapshot: The sessions to predict with, from `build_snapshot`. The default is the active sessions.

        Returns:
            For one image, its `Prediction`; a failure is raised. For an iterable, a list with a `Prediction`
            or a `SpromptsError` for each image.
        """
        is_single = is_single_image(images)
        images = list_image_sources([images] if is_single else images)
        domains = _list_domains(domain, len(images))
        results = self._classify_images(images, domains, snapshot or self._snapshot)
        if not is_single:
            return results
        if isinstance(results[0], SpromptsError):
            raise results[0]
        return results[0]

    @release_openmp_threads()
    @torch.enable_grad()
    def train_session(
        self,
        domain: str,
        samples: Sequence[Sample],
        *,
        labels: Sequence[str] | None = None,
        groups: Sequence[str | None] | None = None,
        normal: str | None = None,
        parent: Session | None = None,
        progress: FractionCallback | None = None,
        on_routing_features: RoutingFeaturesCallback | None = None,
    ) -> Session:
        """Train and return a session. The active sessions do not change.

        Args:
            domain: The session's domain. With a `parent`, the parent's spelling is used.
            samples: The labeled images.
            labels: The labels of `samples`. If `samples` reads images lazily, passing them saves a pass.
            groups: The groups of `samples`. They are read from `samples` only if `labels` is omitted too.
            normal: The normal class, which may be the only one. The default is the parent's.
            parent: The domain's session to build on.
            progress: Receives the completed fraction. An exception that it raises cancels training.
            on_routing_features: Observes the features that the routing centroids are fitted to.

        Raises:
            InvalidImageError: An image cannot be decoded.
            SpromptsError: The batch is too small or has too many classes, memory ran out, or training
                diverged.
        """
        check_device_process(self.device, self._process_id)
        start_time = time.perf_counter()
        if not labels:
            labels, sample_groups = list_labels_and_groups(samples)
            groups = groups or sample_groups
        parent_normal = parent.details.normal_class if parent else None
        normal = parent_normal if normal is None else normal
        known_classes = parent.classes if parent else ()
        known_sample_count = parent.details.total_sample_count if parent else 0
        if reason := check_batch_size(
            Counter(labels), known_classes, known_sample_count, normal_class=normal
        ):
            raise SpromptsError(f"The batch for {domain!r} cannot be learned: {reason}.")
        classes = deduplicate_names([*known_classes, *labels])
        normal_index = None if normal is None else int(_convert_to_class_indices([normal], classes))
        context = TrainingContext(
            read_image=lambda index: samples[index].image,
            labels=_convert_to_class_indices(labels, classes),
            classes=classes,
            group_names=groups or (),
            normal_index=normal_index,
            parent_normal_index=None if parent_normal is None else classes.index(parent_normal),
            device=self.device,
            generator=torch.Generator(),
            report_progress=progress or (lambda fraction: None),
            parent=SessionWeights.from_session(parent, self.device, self._layout) if parent else None,
            parent_statistics=ClassStatistics.deserialize(parent.statistics, self.device) if parent else None,
            on_routing_features=on_routing_features,
        )

        def run_attempt(batch_size_divisor: int) -> TrainingResult:
            context.generator.manual_seed(self.options.seed)
            return self.method.train_session(replace(context, batch_size_divisor=batch_size_divisor))

        with use_training_stream(self.device):
            result = retry_on_out_of_memory(run_attempt, max(self.batch_size, TRAIN_BATCH_SIZE))
        tensors = result.weights.serialize()
        details = SessionDetails(
            total_sample_count=known_sample_count + len(samples),
            serving=result.weights.serving_config,
            validation=result.validation_metrics,
            training_seconds=round(time.perf_counter() - start_time, 3),
            normal_class=None if normal_index is None else classes[normal_index],
        )
        context.report_progress(1.0)
        return Session(
            domain=parent.domain if parent else normalize_name(domain),
            classes=classes,
            sample_count=len(samples),
            details=details,
            tensors=tensors,
            statistics=result.statistics.serialize(),
            validation_rows=result.validation_rows,
        )

    @release_openmp_threads()
    @torch.inference_mode()
    def find_groups(self, samples: Sequence[Sample]) -> list[int]:
        """Return a group index for each of `samples`, as training finds them for its validation splits."""
        labels, groups = list_labels_and_groups(samples)
        classes = deduplicate_names(labels)
        context = TrainingContext(
            read_image=lambda index: samples[index].image,
            labels=_convert_to_class_indices(labels, classes),
            classes=classes,
            device=self.device,
            generator=torch.Generator().manual_seed(self.options.seed),
            report_progress=lambda fraction: None,
        )
        features = self.method.compute_routing_features(context)
        return find_groups(features, context.labels, groups).tolist()

    def learn(
        self,
        domain: Label,
        images: FilePath | LabeledImages,
        *,
        fresh: bool = False,
        normal: Label | None = None,
    ) -> Session:
        """Train a session, activate it in place of the domain's active session, and return it.

        Args:
            domain: The domain's name.
            images: A directory of class directories, a CSV manifest, `(image, label)` pairs or
                `(image, label, group)` triples. An invalid file is skipped with a warning; an invalid image
                among pairs or triples is an error.
            fresh: Whether to ignore the domain's active session instead of building on it.
            normal: The normal class, which may be the only one. The default is that of the active session.
        """
        domain_name = convert_to_name(domain)
        snapshot = self._snapshot
        sessions = dict(snapshot.sessions)
        session_id = max(sessions, default=0) + 1
        replaced_id = snapshot.find_session_id(domain_name)
        replaced_session = None if replaced_id is None else sessions.pop(replaced_id)
        parent = None if fresh else replaced_session
        normal_class = None if normal is None else convert_to_name(normal)
        session = self._train_from_sources(domain_name, images, parent, normal_class)
        # A registry that imports the session reads its lineage from these fingerprints.
        ancestors = (compute_session_fingerprint(parent), *parent.ancestors) if parent else ()
        session = replace(session, ancestors=ancestors, validation_rows=None)
        self.activate_sessions(sessions | {session_id: session}, revision=session_id)
        return session

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the active sessions to one file, for `load` and for `sprompts sessions import`."""
        write_export(Path(path), Export(self.identity, self.sessions), overwrite=overwrite)

    def import_sessions(self, export: Export, path: FilePath) -> None:
        """Replace the active sessions with those of `export`. Error messages name `path` as its source.

        Raises:
            SpromptsError: The export has another identity, or a session cannot be served or built on.
        """
        if mismatch := describe_mismatch(export.identity, self.identity):
            raise SpromptsError(f"{path} was made with {mismatch}.")
        for session in export.sessions.values():
            try:
                self._check_session(session)
            except (ValueError, LookupError, TypeError, RuntimeError) as error:
                cause = str(error) if type(error) is ValueError else repr(error)
                raise SpromptsError(
                    f"{path} contains an unusable session of {session.domain}: {cause}."
                ) from None
        # As in `learn`, the revision is the highest session id.
        self.activate_sessions(export.sessions, revision=max(export.sessions))

    @release_openmp_threads()
    @torch.inference_mode()
    def _classify_images(
        self, images: list[ImageSource | LoadedImage], domains: list[str | None], snapshot: RevisionSnapshot
    ) -> list[Prediction | SpromptsError]:
        check_device_process(self.device, self._process_id)
        prepare_source = partial(_prepare_source, self.method.get_image_preparer(snapshot))
        batches: Iterable[Sequence[LoadedImage | SpromptsError]]
        if len(images) == 1 or all(isinstance(image, LoadedImage) for image in images):
            batches = batched(map(prepare_source, images), self.batch_size)  # Threads would only add latency.
        else:
            batches = self.method.prefetch_batches(prepare_source, images)
        results = []
        wait_for_previous: Callable[[], list[Prediction | SpromptsError]] = list
        for batch, batch_domains in zip(batches, batched(domains, self.batch_size), strict=True):
            # The device runs one batch while the host uploads the next and builds the previous predictions.
            wait_for_batch = launch_batch(
                self.method, snapshot, batch, batch_domains, self._zero_shot, self.pass_graphs
            )
            results += wait_for_previous()
            wait_for_previous = wait_for_batch
        return results + wait_for_previous()

    def _train_from_sources(
        self, domain: str, images: FilePath | LabeledImages, parent: Session | None, normal: str | None
    ) -> Session:
        def train_from_samples(samples: FileSamples | SourceSamples) -> Session:
            return self.train_session(
                domain, samples, labels=samples.labels, groups=samples.groups, normal=normal, parent=parent
            )

        if isinstance(images, PATH_TYPES):
            files = list_labeled_files(Path(images))
            return retry_without_invalid_files(files, lambda valid: train_from_samples(FileSamples(valid)))
        samples = SourceSamples(images)
        try:
            return train_from_samples(samples)
        except InvalidImageError:
            samples.validate_images()  # Raises an error that includes the index of the invalid image.
            raise

    def _check_session(self, session: Session) -> None:
        """Raise an exception unless the weights and the statistics of `session` match this model."""
        cpu = torch.device("cpu")
        weights = SessionWeights.from_session(session, cpu, self._layout)
        widths = [self._layout.patch_head_width] if weights.patch_centroids else self._layout.head_widths
        allowed_widths = [width for width in widths if width >= len(weights.head.weight)]
        ClassStatistics.deserialize(session.statistics, cpu).check_tensors(
            len(session.classes), allowed_widths
        )


def _prepare_source(
    prepare_image: ImagePreparer, image: ImageSource | LoadedImage | InvalidImageError
) -> LoadedImage | SpromptsError:
    """Return `image` decoded, or the error, so that an invalid image does not fail its batch."""
    if isinstance(image, LoadedImage | InvalidImageError):
        return image
    try:
        return prepare_image(read_image_source(image))
    except InvalidImageError as error:
        return error


def _list_domains(domain: Any, image_count: int) -> list[str | None]:
    """Return a name or None for each image, from `domain`, which is one such value or an iterable of them."""
    domain = unwrap_scalar(domain)
    if isinstance(domain, str | bytes) or not isinstance(domain, Iterable):
        return [None if domain is None else convert_to_name(domain)] * image_count
    # An invalid text fails only its own image, as a domain without a session.
    names = [name if name is None or type(name) is str else convert_to_name(name) for name in domain]
    if len(names) != image_count:
        raise SpromptsError(f"There are {image_count:,} images and {len(names):,} domains.")
    return names


def _convert_to_class_indices(labels: Sequence[str], classes: Sequence[str]) -> Tensor:
    indices_by_key = {get_name_key(name): index for index, name in enumerate(classes)}
    return torch.tensor([indices_by_key[get_name_key(label)] for label in labels])
