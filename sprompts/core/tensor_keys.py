"""The safetensors keys of a stored session. Registries and exports contain them, so they never change."""

from collections.abc import Iterable
from typing import NamedTuple


class CentroidKeys(NamedTuple):
    """The keys of the three tensors that make up one set of centroids."""

    centroids: str
    member_counts: str
    radius: str


# Keys of `Session.tensors`.
PROMPTS = "prompts"
HEAD_WEIGHT = "head.weight"
HEAD_BIAS = "head.bias"
NOVELTY_KEYS = CentroidKeys("familiar.centroids", "familiar.members", "familiar.radius")
_ROUTING_PREFIX = "territory."
PATCH_PREFIX = "patches."
PATCH_CENTROIDS = "patches.centroids"
PATCH_MEMBER_COUNTS = "patches.members"
ANOMALY_PREFIX = "anomaly."
ANOMALY_WEIGHT = "anomaly.weight"
ANOMALY_BIAS = "anomaly.bias"
ANOMALY_THRESHOLD = "anomaly.threshold"
SHARED_PREFIX = "shared."
SHARED_MARGIN = "shared.margin"

# Keys of `Session.statistics`. `Session.tensors` has them too, after `ANOMALY_PREFIX` and `SHARED_PREFIX`.
STATISTICS_COUNTS = "counts"
STATISTICS_MEANS = "means"
STATISTICS_SCATTER_FACTOR = "spread"
STATISTICS_RESIDUAL_SCATTER = "rest"


def get_routing_keys(resolution: int) -> CentroidKeys:
    """Return the keys of the centroids that route images of `resolution` by `resolution` pixels.

    >>> get_routing_keys(128).member_counts
    'territory.128.members'
    """
    prefix = f"{_ROUTING_PREFIX}{resolution}"
    return CentroidKeys(f"{prefix}.centroids", f"{prefix}.members", f"{prefix}.radius")


def list_routing_resolutions(keys: Iterable[str]) -> list[int]:
    """Return the resolutions that have routing centroids among `keys`, in ascending order.

    Raises:
        ValueError: The resolution in a routing key is not an integer.

    >>> list_routing_resolutions([*get_routing_keys(192), *get_routing_keys(64), PROMPTS])
    [64, 192]
    """
    return sorted({int(key.split(".")[1]) for key in keys if key.startswith(_ROUTING_PREFIX)})
