"""Schedules the passes of one batch: one for each resolution at which its images are routed or classified."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sprompts.data.loaded_image import LoadedImage
from sprompts.hardware.out_of_memory import is_out_of_memory_error
from sprompts.hardware.streams import HostCopy
from sprompts.inference.encoder import Encoder, PassResult
from sprompts.inference.graphs.pass_graphs import PassGraph, PassGraphs
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.routing.router import NOT_FORCED, Routes


class LaunchedPass(NamedTuple):
    """A pass that the device may still be running."""

    image_indices: list[int]
    resolution: int
    output: HostCopy
    source: PassResult | PassGraph
    """Keeps the device memory of the pass allocated."""


class BatchPasses:
    """Launches the first pass of a batch, so that the host is free until it calls `wait_for_rows`.

    An image takes a further pass only if its session classifies at another resolution than it was routed at.

    Args:
        encoder: The method that trained the sessions.
        snapshot: At least one session.
        images: The batch.
        named_indices: For each image, a session index, or None to route it.
        graphs: Without them, every pass runs eagerly.
    """

    def __init__(
        self,
        encoder: Encoder,
        snapshot: RevisionSnapshot,
        images: Sequence[LoadedImage],
        named_indices: Sequence[int | None],
        graphs: PassGraphs | None = None,
    ) -> None:
        self._encoder = encoder
        self._snapshot = snapshot
        self._images = images
        self._graphs = graphs
        self._session_indices = [NOT_FORCED if index is None else index for index in named_indices]
        self._is_named = [index is not None for index in named_indices]
        self._pending: dict[int, list[int]] = defaultdict(list)
        for image_index, (image, session_index) in enumerate(zip(images, named_indices, strict=True)):
            if session_index is None:
                resolution = encoder.select_routing_resolution(image, snapshot)
            else:
                resolution = snapshot.infos[session_index].routing_resolution
            self._pending[resolution].append(image_index)
        self.passes: list[LaunchedPass] = []
        """In order. The last one that contains an image classifies it."""
        self._launch_next_pass()

    def wait_for_rows(self) -> list[list[float]]:
        """Return each image's row of `PassResult.output`, with the distance of the pass that routed it."""
        infos = self._snapshot.infos
        rows: list[list[float]] = [[]] * len(self._images)
        for image_indices, resolution, output, _ in self.passes:  # The loop extends this list.
            has_router = resolution in self._snapshot.routers
            for image_index, row in zip(image_indices, output.wait_for_tensor().tolist(), strict=True):
                if not has_router:
                    row[1] = rows[image_index][1]
                rows[image_index] = row
                info = infos[int(row[0])]
                if info.resolution != resolution:
                    self._session_indices[image_index] = int(row[0])
                    is_routed = info.routing_resolution == resolution
                    next_resolution = info.resolution if is_routed else info.routing_resolution
                    self._pending[next_resolution].append(image_index)
            self._launch_next_pass()
        return rows

    def _launch_next_pass(self) -> None:
        if not self._pending:
            return
        encoder = self._encoder
        resolution = min(self._pending)
        image_indices = self._pending.pop(resolution)
        forced_indices = [self._session_indices[index] for index in image_indices]
        has_table = resolution in self._snapshot.tables and any(
            index == NOT_FORCED or self._snapshot.infos[index].resolution == resolution
            for index in forced_indices
        )
        pixels = encoder.pixel_loader.stack_pixels(
            [self._images[index] for index in image_indices], resolution
        )
        is_named = [self._is_named[index] for index in image_indices]
        flags = torch.tensor([forced_indices, is_named], pin_memory=pixels.is_cuda).T
        output, source = self._run_pass(pixels, flags.to(encoder.device, non_blocking=True), has_table)
        self.passes.append(LaunchedPass(image_indices, resolution, HostCopy(output), source))

    def _run_pass(
        self, pixels: Tensor, flags: Tensor, has_table: bool
    ) -> tuple[Tensor, PassResult | PassGraph]:
        snapshot = self._snapshot
        if self._graphs and (graph := self._graphs.find_graph(snapshot, pixels, has_table)):
            try:
                return graph.replay(pixels, flags), graph
            except Exception as error:  # If it left the device unusable, the eager pass raises it again.
                if not is_out_of_memory_error(error):
                    self._graphs.disable_graphs(error)
        resolution = pixels.shape[1]
        table = snapshot.tables[resolution] if has_table else None
        result = self._encoder.run_pass(pixels, flags, snapshot.routers.get(resolution), table)
        return result.output, result


class ClassifiedImage(NamedTuple):
    """One image's part of the pass that classified it."""

    image_index: int
    values: list[float]
    """Its row of `BatchPasses.wait_for_rows`."""
    result: PassResult
    row: int

    @property
    def routes(self) -> Routes:
        """Its row of each tensor of `result.routes`."""
        return Routes(*(tensor[self.row] for tensor in self.result.routes))

    @property
    def features(self) -> Tensor:
        assert self.result.features is not None
        return self.result.features[self.row]


def run_passes(
    encoder: Encoder,
    snapshot: RevisionSnapshot,
    images: Sequence[LoadedImage],
    named_indices: Sequence[int | None],
) -> list[ClassifiedImage]:
    """Classify `images` eagerly, and keep their tensors. The arguments are those of `BatchPasses`."""
    batch = BatchPasses(encoder, snapshot, images, named_indices)
    rows = batch.wait_for_rows()
    classified_images = {}
    for image_indices, _, _, result in batch.passes:
        assert isinstance(result, PassResult)
        for row, index in enumerate(image_indices):
            classified_images[index] = ClassifiedImage(index, rows[index], result, row)
    return sorted(classified_images.values())
