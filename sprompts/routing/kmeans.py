"""Thread-safe K-Means through faiss, on the CPU or a GPU."""

import threading
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

KMEANS_ITERATIONS = 15
KMEANS_RESTARTS = 2
GPU_SCRATCH_BYTES = 64 * 2**20
"""The temporary GPU memory of faiss. By default it reserves up to 1.5 GiB."""

_GPU_LOCK = threading.Lock()
"""faiss's GPU resources must not be used by two threads at once, even to free an index."""


def run_kmeans(
    points: Tensor,
    cluster_count: int,
    device: torch.device,
    *,
    weights: Tensor | None = None,
    iterations: int = KMEANS_ITERATIONS,
    restarts: int = KMEANS_RESTARTS,
) -> Tensor:
    """Cluster `points` [count, width] with `weights` [count], fp32 on the CPU. Return the cluster indices."""
    import faiss  # Predicting does not need it.

    array = np.ascontiguousarray(points.numpy())
    clustering = faiss.Clustering(array.shape[1], cluster_count)
    clustering.niter = iterations
    clustering.nredo = restarts
    clustering.min_points_per_centroid = 1
    uses_gpu = device.type == "cuda" and faiss.get_num_gpus() > 0
    with _GPU_LOCK if uses_gpu else nullcontext():
        if uses_gpu:
            config = faiss.GpuIndexFlatConfig()
            config.device = device.index or 0
            index: Any = faiss.GpuIndexFlatL2(_get_gpu_resources(), array.shape[1], config)
        else:
            index = faiss.IndexFlatL2(array.shape[1])
        clustering.train(array, index, None if weights is None else weights.numpy())
        _, assignments = index.search(array, 1)
        del index  # Frees it while the lock is held.
    return torch.from_numpy(assignments[:, 0])


@cache
def _get_gpu_resources() -> Any:
    import faiss

    resources = faiss.StandardGpuResources()
    resources.setTempMemory(GPU_SCRATCH_BYTES)
    # The default 256 MiB of pinned host memory only pages inputs of that size, which K-Means never gets.
    resources.setPinnedMemory(0)
    return resources
