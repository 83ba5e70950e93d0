"""Provides a backbone's towers from the weight cache, and extracts them through the library on a miss."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from sprompts.backbones.sources import fingerprint_source
from sprompts.backbones.weight_cache import WeightCache
from sprompts.backbones.weights import TextWeights, VisionWeights
from sprompts.errors import SpromptsError


class CachedExtraction:
    """The verified weights of one model. A tower that is cached is read on each request, and not retained.

    Args:
        name: A result of `resolve_backbone_name`.

    Attributes:
        digest: The SHA-256 of the image tower's weights.
        geometry: The patch size and the stored resolution, in pixels.
        has_text_tower: Whether `load_text_weights` can be called.

    Raises:
        SpromptsError: `name` is unknown, loading failed, or the encoders cannot run this variant.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._cache = WeightCache(name)
        self._uncached_towers: dict[str, Any] = {}
        origin = self._cache.read_value("origin")
        if origin is None or origin["source"] != fingerprint_source(name, origin["repository"]):
            origin, towers = self._extract_towers()
            self._uncached_towers = {
                key: tower
                for key, tower in towers.items()
                if not self._write_weights(key, tower, origin["source"])
            }
        self._source: str | None = origin["source"]
        self.digest: str = origin["digest"]
        self.geometry: tuple[int, int] = origin["geometry"]
        self.has_text_tower: bool = origin["has_text_tower"]

    def load_vision_weights(self) -> VisionWeights:
        """Return the image tower. If it could not be cached, only the first call avoids an extraction."""
        return (
            self._uncached_towers.pop("vision", None)
            or self._read_weights("vision")
            or self._extract_tower_again("vision")
        )

    def load_text_weights(self) -> TextWeights:
        """Return the text tower. Raises `SpromptsError` if it is not cached and its source has changed."""
        weights: TextWeights | None = self._uncached_towers.get("text") or self._read_weights("text")
        return weights if weights and weights.tokenize.has_files() else self._extract_tower_again("text")

    def load_derived_weights(self, key: str, derive_weights: Callable[[], VisionWeights]) -> VisionWeights:
        """Return the result of `derive_weights`, which is cached under `key` until the source changes."""
        weights: VisionWeights | None = self._read_weights(key)
        if weights is None:
            weights = derive_weights()
            if self._write_weights(key, weights, self._source):
                # Unlike the derived tensors, a mapped file is shared and can be evicted from memory.
                weights = self._read_weights(key) or weights
        return weights

    def _read_weights(self, key: str) -> Any:
        cached = self._cache.read_value(key)
        return cached["weights"] if cached and cached["source"] == self._source else None

    def _write_weights(self, key: str, weights: VisionWeights | TextWeights, source: str | None) -> bool:
        return source is not None and self._cache.write_value(key, {"source": source, "weights": weights})

    def _extract_tower_again(self, key: Literal["vision", "text"]) -> Any:
        origin, towers = self._extract_towers()
        if origin["digest"] != self.digest or key not in towers:
            raise SpromptsError(f"The weights of {self.name} have changed since they were loaded.")
        self._write_weights(key, towers[key], origin["source"])
        return towers[key]

    def _extract_towers(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Load the model through its library. Cache and return its origin, and return its towers by key."""
        # This import takes seconds. An invalid device or precision is reported before it.
        from sprompts.backbones.extraction import extract_weights

        # A directory is fingerprinted first, so that a change during loading invalidates the cache.
        is_directory = Path(self.name).is_dir()
        source = fingerprint_source(self.name, None) if is_directory else None
        vision, text, repository = extract_weights(self.name)
        if is_directory:
            repository = None
        elif repository:
            source = fingerprint_source(self.name, repository)
        origin = {
            "source": source,
            "repository": repository,
            "digest": vision.compute_digest(),
            "geometry": (vision.patch_embedding.weight.shape[-1], vision.preprocessing.resolution),
            "has_text_tower": text is not None,
        }
        if source is not None:
            self._cache.write_value("origin", origin)
        return origin, {"vision": vision} if text is None else {"vision": vision, "text": text}
