"""Decodes small images in child processes. That work is mostly Python code, so threads do not speed it up."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import batched
from multiprocessing.connection import Connection
from typing import Any

from sprompts.daemon.runtime.model_probe import PROBE_IMAGE
from sprompts.daemon.serving.child_process import ChildProcess

logger = logging.getLogger(__name__)

MAX_PROCESS_COUNT = 4
"""This many decode faster than one interpreter parses requests and publishes responses."""
CORES_PER_PROCESS = 4
MIN_IMAGES_PER_SECOND = 4_000
"""The processes start at this rate, so a daemon with a slower model or less traffic never has them."""
MIN_IMAGES_PER_PROCESS = 16
RESPONSE_TIMEOUT_SECONDS = 10
RESTART_DELAY_SECONDS = 60

type ImagePreparer = Callable[[bytes], Any]
"""A picklable equivalent of `Model.prepare_image` that imports no torch."""


def get_default_process_count() -> int:
    return min(MAX_PROCESS_COUNT, (os.process_cpu_count() or 1) // CORES_PER_PROCESS)


class DecodeProcesses:
    """An optional accelerator: the caller decodes whatever it returns no result for. Not thread-safe."""

    def __init__(self, process_count: int, get_preparer: Callable[[], ImagePreparer]) -> None:
        self._process_count = process_count
        self._get_preparer = get_preparer
        self._starting_children: list[ChildProcess] = []
        self._children: list[ChildProcess] = []
        self._window_start_time = time.monotonic()
        self._window_image_count = 0
        self._earliest_start_time = 0.0

    def prepare_images(self, images: Sequence[bytes]) -> list[Any]:
        """Return each of `images` prepared, or None if it is invalid or no process has decoded it."""
        try:
            self._start_children_if_due(len(images))
            if child_count := min(len(self._children), len(images) // MIN_IMAGES_PER_PROCESS):
                return self._distribute_images(images, child_count)
        except Exception as error:
            logger.warning("A decoding process failed (%r); decoding continues without them.", error)
            self.close()
            self._earliest_start_time = time.monotonic() + RESTART_DELAY_SECONDS
        return [None] * len(images)

    def close(self) -> None:
        for child in (*self._starting_children, *self._children):
            child.close()
        self._starting_children = []
        self._children = []

    def _start_children_if_due(self, image_count: int) -> None:
        """Start the children without waiting for them. A child is ready once it has decoded one image."""
        for child in [child for child in self._starting_children if child.connection.poll()]:
            child.connection.recv()
            self._starting_children.remove(child)
            self._children.append(child)
        now = time.monotonic()
        if now - self._window_start_time > 1:
            self._window_start_time = now
            self._window_image_count = 0
        self._window_image_count += image_count
        is_due = self._window_image_count >= MIN_IMAGES_PER_SECOND and now >= self._earliest_start_time
        while is_due and len(self._children) + len(self._starting_children) < self._process_count:
            child = ChildProcess(_serve_tasks, {"OMP_NUM_THREADS": "1"})
            self._starting_children.append(child)
            child.set_io_timeout(RESPONSE_TIMEOUT_SECONDS)
            child.connection.send((self._get_preparer(), [PROBE_IMAGE]))

    def _distribute_images(self, images: Sequence[bytes], child_count: int) -> list[Any]:
        preparer = self._get_preparer()
        chunks = list(batched(images, math.ceil(len(images) / child_count), strict=False))
        connections = [child.connection for child in self._children[: len(chunks)]]
        for connection, chunk in zip(connections, chunks, strict=True):
            connection.send((preparer, chunk))
        return [result for connection in connections for result in connection.recv()]


def _serve_tasks(connection: Connection) -> None:
    while True:
        preparer, images = connection.recv()
        results = [None] * len(images)
        for index, image in enumerate(images):
            with suppress(Exception):  # The parent decodes this image again, and handles the error.
                results[index] = preparer(image)
        connection.send(results)
