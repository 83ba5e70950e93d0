"""Trains sessions with the `Model` that serves, and serializes them for the workspace."""

import json
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sprompts.backbones.loading import Backbone
from sprompts.core.options import Options
from sprompts.core.progress import FractionCallback
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.data.labeled_files import DomainFiles, FileSamples
from sprompts.evaluation.cache.feature_cache import CachedSplitVit, FeatureCache
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.evaluation.method_specs import MethodSpec
from sprompts.evaluation.runners.fixed_language import FixedLanguage
from sprompts.evaluation.two_pass_settings import build_two_pass_config
from sprompts.methods.base import Method
from sprompts.methods.one_pass.method import OnePass
from sprompts.methods.two_pass.method import TwoPass
from sprompts.model import METHODS, Model

_ROUTING_FEATURES_PREFIX = "routing_features."


@dataclass(frozen=True)
class TrainedSession:
    """A session, its cost, and the by-products of its training that the evaluation reuses."""

    session: Session
    learn_seconds: float
    byte_count: int
    """The size of the session's tensors and class statistics."""
    routing_features: Mapping[int, Tensor]
    """By resolution, the features that its centroids were fitted to."""
    language_prompt: Tensor | None
    """The prompt that `fixed-language` passes to the next domain; None for other methods."""

    def to_tensors(self) -> TensorDict:
        """Serialize it as a workspace stage. The class statistics are dropped: no domain is trained twice."""
        metadata = {
            "domain": self.session.domain,
            "classes": self.session.classes,
            "sample_count": self.session.sample_count,
            "details": self.session.details.to_json(),
            "learn_seconds": self.learn_seconds,
            "byte_count": self.byte_count,
        }
        tensors = {
            "metadata": torch.frombuffer(bytearray(json.dumps(metadata).encode()), dtype=torch.uint8),
            "session_tensors": torch.frombuffer(bytearray(self.session.tensors), dtype=torch.uint8),
        }
        for resolution, features in self.routing_features.items():
            tensors[f"{_ROUTING_FEATURES_PREFIX}{resolution}"] = features
        if self.language_prompt is not None:
            tensors["language_prompt"] = self.language_prompt
        return tensors

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        metadata = json.loads(tensors["metadata"].numpy().tobytes())
        session = Session(
            domain=metadata["domain"],
            classes=tuple(metadata["classes"]),
            sample_count=metadata["sample_count"],
            details=SessionDetails.from_json(metadata["details"]),
            tensors=tensors["session_tensors"].numpy().tobytes(),
        )
        routing_features = {
            int(name.removeprefix(_ROUTING_FEATURES_PREFIX)): features
            for name, features in tensors.items()
            if name.startswith(_ROUTING_FEATURES_PREFIX)
        }
        return cls(
            session=session,
            learn_seconds=metadata["learn_seconds"],
            byte_count=metadata["byte_count"],
            routing_features=routing_features,
            language_prompt=tensors.get("language_prompt"),
        )


class SessionTrainer:
    """Builds the `model` for `spec`, with every pass of its backbone going through `feature_cache`."""

    feature_cache: FeatureCache

    def __init__(self, spec: MethodSpec, feature_database: sqlite3.Connection) -> None:
        def create_method(backbone: Backbone, options: Options) -> Method:
            self.feature_cache = FeatureCache(feature_database, backbone)
            return _create_cached_method(spec, backbone, options, self.feature_cache)

        self.model = Model(spec.options, method_factory=create_method)

    def train_session(
        self,
        domain: DomainFiles,
        previous: TrainedSession | None,
        progress: FractionCallback,
        normal_class: str | None = None,
    ) -> TrainedSession:
        """Train a session on `domain.train`. Only `fixed-language` reads the `previous` domain's result."""
        method = self.model.method
        if isinstance(method, FixedLanguage):
            method.language_prompt = previous.language_prompt if previous else None
        routing_features: dict[int, Tensor] = {}
        samples = FileSamples(domain.train)
        start_time = self.feature_cache.read_clock()
        session = self.model.train_session(
            domain.name,
            samples,
            labels=samples.labels,
            groups=samples.groups,
            normal=normal_class,
            progress=progress,
            on_routing_features=routing_features.__setitem__,
        )
        learn_seconds = self.feature_cache.read_clock() - start_time
        language_prompt = None
        if isinstance(method, FixedLanguage) and method.language_prompt is not None:
            language_prompt = method.language_prompt.detach()
        return TrainedSession(
            session=session,
            learn_seconds=learn_seconds,
            byte_count=len(session.tensors) + len(session.statistics),
            routing_features=routing_features,
            language_prompt=language_prompt,
        )


def _create_cached_method(
    spec: MethodSpec, backbone: Backbone, options: Options, cache: FeatureCache
) -> Method:
    method_class = FixedLanguage if spec.kind == "fixed-language" else METHODS[options.method]
    if issubclass(method_class, OnePass):
        return method_class(backbone, options, create_split_vit=lambda vit: CachedSplitVit(vit, cache))
    if issubclass(method_class, TwoPass):
        config = build_two_pass_config(spec)
        return method_class(backbone, options, config=config, image_encoder=cache.encode_images)
    return method_class(backbone, options)
