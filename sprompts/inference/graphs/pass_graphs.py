"""Decides when a pass is captured and compiled, checks the result, and falls back to the eager pass."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sprompts.backbones.loading import Backbone
from sprompts.hardware.cuda_graph import CAPTURE_LOCK
from sprompts.hardware.graph_pool import TensorFunction, capture_graph
from sprompts.hardware.out_of_memory import is_out_of_memory_error
from sprompts.inference.encoder import Encoder
from sprompts.inference.graphs.block_compiler import compile_in_child, load_kernels
from sprompts.inference.graphs.capture_thread import get_capture_thread
from sprompts.inference.graphs.compiled_backbone import build_compiled_backbone, list_first_blocks
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.routing.router import NOT_FORCED

logger = logging.getLogger(__name__)

PASSES_BEFORE_CAPTURE = 8
"""For each shape and revision. A capture costs about as much as this many eager passes."""
PASSES_BEFORE_COMPILING = 100
"""A process that classifies only a few batches never starts a compiler."""
BUCKET_STEP = 64
REPLAY_TOLERANCE = 1e-3
"""A graph runs the same kernels as the pass that it was captured from."""


def select_bucket_size(image_count: int, max_batch_size: int) -> int:
    """Return the padded size of a batch: a power of 2 up to `BUCKET_STEP`, and then a multiple of it.

    It is at least 2, because the compiler would need separate kernels for a dimension of size 1.

    >>> [select_bucket_size(count, 200) for count in (1, 3, 64, 65, 129, 193)]
    [2, 4, 64, 128, 192, 200]
    """
    step = min(BUCKET_STEP, 1 << (image_count - 1).bit_length())
    return max(2, image_count, min(max_batch_size, image_count + -image_count % step))


class PassShape(NamedTuple):
    """What distinguishes the graphs of one snapshot."""

    bucket_size: int
    resolution: int
    has_table: bool


class PassGraph(NamedTuple):
    """A captured pass that has been checked."""

    replay: TensorFunction
    """Maps the `pixels` and `flags` of `Encoder.run_pass` to `PassResult.output`."""
    is_compiled: bool


@dataclass(eq=False)
class _SnapshotGraphs:
    snapshot: RevisionSnapshot | None = None
    graphs: dict[PassShape, PassGraph] = field(default_factory=dict)
    pass_counts: Counter[PassShape] = field(default_factory=Counter)


class PassGraphs:
    """The graphs of the active snapshot. Thread-safe, and no caller waits for a compiler.

    A shape that recurs is captured with eager kernels, and again once the blocks are compiled. A new
    revision needs only new captures.

    Args:
        encoder: Runs the eager pass.
        create_encoder: Returns an encoder like `encoder` on another backbone.
        max_batch_size: The largest bucket size.
        capture_in_background: Whether the pass that starts a capture continues without it. During a capture,
            `torch.cuda.synchronize` raises on every thread, so this is for programs that never call it.
    """

    def __init__(
        self,
        encoder: Encoder,
        create_encoder: Callable[[Backbone], Encoder],
        max_batch_size: int,
        *,
        capture_in_background: bool,
    ) -> None:
        self._encoder = encoder
        self._create_encoder = create_encoder
        self._max_batch_size = max_batch_size
        self._capture_in_background = capture_in_background
        self._compiled_encoder: Encoder | None = None
        self._compiler_thread: threading.Thread | None = None
        self._active = _SnapshotGraphs()
        self._pass_count = 0
        self._has_failed = False
        self._lock = threading.Lock()

    @property
    def graphs(self) -> dict[PassShape, PassGraph]:
        """The graphs in use."""
        return dict(self._active.graphs)

    def activate_snapshot(self, snapshot: RevisionSnapshot) -> None:
        """Release the previous snapshot's graphs. Passes with any other snapshot than this run eagerly."""
        with self._lock:
            self._active = _SnapshotGraphs(None if self._has_failed else snapshot)

    def find_graph(self, snapshot: RevisionSnapshot, pixels: Tensor, has_table: bool) -> PassGraph | None:
        """Return the graph for a pass, or None if the pass must run eagerly. This may start a capture.

        The caller must keep the graph until its output has reached the host.
        """
        active = self._active
        if snapshot is not active.snapshot:
            return None
        shape = PassShape(select_bucket_size(len(pixels), self._max_batch_size), pixels.shape[1], has_table)
        try:
            self._count_pass(active, shape)
        except RuntimeError as error:  # No thread can be started.
            self.disable_graphs(error)
        return active.graphs.get(shape)

    def disable_graphs(self, error: Exception) -> None:
        """Run all later passes eagerly, because a graph failed with `error`."""
        with self._lock:
            if not self._has_failed:
                logger.warning("CUDA graphs are not used, so predictions are slower: %s", repr(error))
            self._has_failed = True
            self._active = _SnapshotGraphs()

    def start_compiler(self) -> None:
        """Compile the blocks in the background, unless that has been started before."""
        with self._lock:
            if self._compiler_thread is None:
                thread = threading.Thread(target=self._run_compiler, name="block-compiler", daemon=True)
                thread.start()
                self._compiler_thread = thread

    def wait_until_idle(self) -> None:
        """Block until the captures and the compilation that have started are complete."""
        if self._compiler_thread:
            self._compiler_thread.join()
        get_capture_thread().wait_until_idle()

    def _count_pass(self, active: _SnapshotGraphs, shape: PassShape) -> None:
        capture_thread = get_capture_thread()
        if not (self._capture_in_background or capture_thread.is_idle):
            return  # It may be loading the compiled blocks, which no caller waits for.
        with self._lock:
            active.pass_counts[shape] += 1
            self._pass_count += 1
            is_capture_due = active.pass_counts[shape] == PASSES_BEFORE_CAPTURE
            is_compiling_due = self._pass_count == PASSES_BEFORE_COMPILING
        if is_capture_due:
            completion = capture_thread.submit_job(partial(self._update_graph, active, shape))
            if not self._capture_in_background:
                completion.wait()
        if is_compiling_due:
            self.start_compiler()

    def _run_compiler(self) -> None:
        try:
            response = compile_in_child(list_first_blocks(self._encoder.backbone))
        except Exception as error:
            if threading.main_thread().is_alive():  # Otherwise the child was killed at exit.
                self._disable_compiled_blocks(error)
        else:
            get_capture_thread().submit_job(partial(self._switch_to_compiled_blocks, response))

    def _switch_to_compiled_blocks(self, response: bytes) -> None:
        try:
            with CAPTURE_LOCK:  # Loading a kernel may synchronize the device.
                kernels = load_kernels(response)
            backbone = build_compiled_backbone(self._encoder.backbone, kernels)
            self._compiled_encoder = self._create_encoder(backbone)
        except Exception as error:
            self._disable_compiled_blocks(error)
            return
        with self._lock:
            self._active.pass_counts.clear()  # Each shape in use is captured again.

    def _disable_compiled_blocks(self, error: Exception) -> None:
        logger.warning("The backbone is not compiled, so predictions are slower: %s", repr(error))
        self._compiled_encoder = None

    def _update_graph(self, active: _SnapshotGraphs, shape: PassShape) -> None:
        """Capture `shape` with the compiled blocks if they work, and otherwise with the eager ones."""
        snapshot = active.snapshot
        if active is not self._active or snapshot is None:
            return
        compiled_encoder = self._compiled_encoder
        try:
            replay = self._capture_pass(compiled_encoder or self._encoder, snapshot, shape)
        except Exception as error:
            if is_out_of_memory_error(error):  # The next revision tries again.
                logger.info("There is not enough memory for a CUDA graph of %s.", shape)
            elif compiled_encoder:
                self._disable_compiled_blocks(error)
                self._update_graph(active, shape)
            else:
                self.disable_graphs(error)
        else:
            active.graphs[shape] = PassGraph(replay, is_compiled=compiled_encoder is not None)

    @torch.no_grad()
    def _capture_pass(self, encoder: Encoder, snapshot: RevisionSnapshot, shape: PassShape) -> TensorFunction:
        """Return the replay function, once it has reproduced the pass on inputs that it has not seen."""
        router = snapshot.routers.get(shape.resolution)
        table = snapshot.tables[shape.resolution] if shape.has_table else None

        def run_pass(pixels: Tensor, flags: Tensor) -> Tensor:
            return encoder.run_pass(pixels, flags, router, table).output

        pixels, flags = (tensor.to(encoder.device) for tensor in _create_test_inputs(snapshot, shape))
        with CAPTURE_LOCK:  # The first run of a compiled kernel may synchronize the device.
            expected = run_pass(pixels, flags)
        replay = capture_graph(run_pass, [torch.zeros_like(pixels), torch.zeros_like(flags)])
        if not torch.allclose(replay(pixels, flags), expected, REPLAY_TOLERANCE, REPLAY_TOLERANCE, True):
            raise ArithmeticError(f"the graph of {shape} does not reproduce its pass")
        return replay


def _create_test_inputs(snapshot: RevisionSnapshot, shape: PassShape) -> tuple[Tensor, Tensor]:
    """Return random `pixels` and `flags`, on the CPU. If there is a router, every other image is routed."""
    generator = torch.Generator().manual_seed(0)
    image_count, resolution, _ = shape
    rows = torch.randint(128, (image_count, resolution, 1, 3), generator=generator, dtype=torch.uint8)
    flags = torch.ones(image_count, 2, dtype=torch.long)
    flags[:, 0] = torch.randint(len(snapshot.infos), (image_count,), generator=generator)
    if resolution in snapshot.routers:
        flags[::2] = torch.tensor([NOT_FORCED, 0])
    return rows + rows.transpose(1, 2), flags
