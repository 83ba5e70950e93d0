"""Turns parsed requests into predictions, decoding one batch while the model runs the previous."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from sprompts.core.prediction import Prediction
from sprompts.daemon.runtime.model_probe import ProbedModel, call_with_probe, check_finite_predictions
from sprompts.daemon.runtime.parallel_decoding import should_decode_in_parallel
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.runtime.worker import ModelFailureError, format_error
from sprompts.daemon.serving.batch_queue import BatchQueue
from sprompts.daemon.serving.bounded_executor import BoundedExecutor, ExecutorLimits
from sprompts.daemon.serving.decode_cost import is_large_image
from sprompts.daemon.serving.decode_processes import DecodeProcesses
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.data.decode_pool import MAX_LARGE_IMAGE_THREADS, DecodePool
from sprompts.errors import InvalidUriError, NoSessionError, SpromptsError
from sprompts.protocol.fields import MessageId
from sprompts.protocol.requests import Request
from sprompts.protocol.uri import parse_uri

logger = logging.getLogger(__name__)

# A stage blocks while this many batches of its output are waiting for the next stage.
MAX_DECODED_BATCHES = 2
MAX_COMPLETED_BATCHES = 4
MODEL_READY_POLL_SECONDS = 0.1
JOIN_TIMEOUT_SECONDS = 10
TASKS_PER_DECODE_THREAD = 4
"""A task per image has too much overhead, and a task per thread leaves threads idle if sizes differ."""
# These three bound the requests that later ones can overtake, whose offsets must fit in a Kafka commit's
# 4,096 bytes of metadata. The executors of all URI prefixes share MAX_URI_REQUESTS.
MAX_LARGE_IMAGE_REQUESTS = 256
MAX_URI_REQUESTS = 256
MAX_DECODE_BATCH_SIZE = 256
MAX_EXECUTOR_BYTES = 256 << 20
URI_THREAD_COUNT = 16
LARGE_IMAGE_THREAD_COUNT = max(1, min(MAX_LARGE_IMAGE_THREADS, (os.process_cpu_count() or 1) - 1))
"""Leaves one core to the other requests."""


@dataclass(slots=True)
class InFlightRequest[Context]:
    """A request inside the pipeline, which releases each form of its image as soon as it has been used."""

    context: Context
    """Whatever the transport needs in order to respond. The pipeline never reads it."""
    id: MessageId
    domain: str | None
    uri: str | None
    image_bytes: bytes
    result: Prediction | SpromptsError | str | None
    """The prediction, an error or an error message. None until there is one."""
    sent_time: float
    """When its producer sent it, in seconds since the epoch."""
    prepared_image: Any = None
    executor: BoundedExecutor[InFlightRequest[Context]] | None = None
    """The executor whose capacity it holds."""

    @classmethod
    def from_request(cls, request: Request, context: Context, sent_time: float = 0) -> Self:
        return cls(context, request.id, request.domain, request.uri, request.image, request.error, sent_time)


type BatchCallback[Context] = Callable[[list[InFlightRequest[Context]]], None]


class ServingPipeline[Context]:
    """Three threads, connected by queues: decode, inference and output.

    Large images, and the URIs of each prefix, are decoded in a `BoundedExecutor` and may complete out of
    order. All other requests complete in the order of submission, including those that fail.

    Attributes:
        failure: The exception that ended one of the threads, after which the pipeline must be closed.
            After a `ModelFailureError`, the requests on which the model failed never complete.
    """

    def __init__(
        self,
        model: ProbedModel,
        uri_fetcher: UriFetcher,
        metrics: ProcessMetrics,
        *,
        max_batch_size: int,
        linger_seconds: float,
        on_completed: BatchCallback[Context],
        on_decoded: BatchCallback[Context] = lambda requests: None,
        decode_processes: DecodeProcesses | None = None,
    ) -> None:
        """Start the threads.

        Args:
            model: Prepares and classifies the images.
            uri_fetcher: Reads the image of a request that has a URI.
            metrics: Receives the duration of each forward pass.
            max_batch_size: The maximum number of images in one forward pass.
            linger_seconds: How long the idle model waits for a batch to fill.
            on_completed: Called on the output thread with requests whose `result` is set.
            on_decoded: Called on a decoding thread with requests that are about to be queued for
                inference. The `result` of a request that has already failed is set.
            decode_processes: Decode the batches of small images. The pipeline closes them.
        """
        self.failure: BaseException | None = None
        self._model = model
        self._uri_fetcher = uri_fetcher
        self._metrics = metrics
        self._max_batch_size = max_batch_size
        self._linger_seconds = linger_seconds
        self._on_completed = on_completed
        self._on_decoded = on_decoded
        self._pending: BatchQueue[InFlightRequest[Context]] = BatchQueue()
        self._decoded: BatchQueue[InFlightRequest[Context]] = BatchQueue()
        self._completed: BatchQueue[InFlightRequest[Context]] = BatchQueue()
        self._closed = threading.Event()
        self._decode_pool = DecodePool()
        self._decode_processes = decode_processes
        self._large_image_executor = self._create_executor(
            "large images", self._decode_in_executor, LARGE_IMAGE_THREAD_COUNT, MAX_LARGE_IMAGE_REQUESTS
        )
        self._uri_executors = {
            prefix: self._create_executor(
                f"URIs under {prefix}",
                self._fetch_in_executor,
                URI_THREAD_COUNT,
                max(1, MAX_URI_REQUESTS // len(uri_fetcher.prefixes)),
            )
            for prefix in uri_fetcher.prefixes
        }
        self._executors = [self._large_image_executor, *self._uri_executors.values()]
        self._decode_thread = self._start_stage("serving-decode", self._run_decode_stage)
        self._inference_thread = self._start_stage("serving-inference", self._run_inference_stage)
        self._output_thread = self._start_stage("serving-output", self._run_output_stage)

    @property
    def pending_count(self) -> int:
        """The number of submitted requests whose decoding has not started."""
        return len(self._pending)

    @property
    def is_output_running(self) -> bool:
        """Whether `on_completed` may still be executing. After `close`, it is if the join timed out."""
        return self._output_thread.is_alive()

    def submit_requests(self, requests: Iterable[InFlightRequest[Context]]) -> None:
        """Queue `requests` without blocking. The caller bounds the queue with `wait_for_capacity`."""
        self._pending.put_items(requests)

    def wait_for_capacity(self, capacity: int, timeout_seconds: float) -> None:
        """Block until `pending_count` is below `capacity`, or `timeout_seconds` have passed."""
        self._pending.wait_for_capacity(capacity, timeout_seconds)

    def discard_pending_requests(self) -> None:
        """Drop the requests whose decoding has not started. They never complete."""
        self._pending.clear()
        for executor in self._executors:
            executor.discard_queued_requests()

    def list_congestion_warnings(self) -> list[str]:
        """Return a message for each executor that delays or rejects requests."""
        return [message for executor in self._executors if (message := executor.describe_congestion())]

    def close(self) -> None:
        """Drop all queued requests, and wait up to `JOIN_TIMEOUT_SECONDS` for each thread to exit."""
        for queue in (self._pending, self._decoded, self._completed):
            queue.close()
        self._closed.set()  # After the queues: this ends URI retries, whose errors must not become responses.
        for executor in self._executors:
            executor.close()
        for thread in (self._decode_thread, self._inference_thread, self._output_thread):
            thread.join(JOIN_TIMEOUT_SECONDS)
        self._decode_pool.close(wait=False)
        if self._decode_processes:
            self._decode_processes.close()

    def _start_stage(self, name: str, stage: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=self._record_failure, args=[stage], name=name, daemon=True)
        thread.start()
        return thread

    def _record_failure(self, function: Callable[..., None], *arguments: object) -> None:
        """Call `function`, and keep its exception as `failure`."""
        try:
            function(*arguments)
        except BaseException as error:
            self.failure = error

    def _create_executor(
        self,
        description: str,
        handle_request: Callable[[InFlightRequest[Context]], None],
        thread_count: int,
        max_requests: int,
    ) -> BoundedExecutor[InFlightRequest[Context]]:
        limits = ExecutorLimits(
            thread_count=min(thread_count, max_requests),
            max_requests=max_requests,
            max_bytes=MAX_EXECUTOR_BYTES,
            max_started=thread_count + MAX_COMPLETED_BATCHES * self._max_batch_size,
        )
        return BoundedExecutor(description, limits, partial(self._record_failure, handle_request))

    def _run_decode_stage(self) -> None:
        while requests := self._pending.take_batch(min(self._max_batch_size, MAX_DECODE_BATCH_SIZE)):
            inline_requests = []
            slow_requests = []
            for request in requests:
                if executor := self._select_executor(request):
                    slow_requests.append((request, executor))
                else:
                    inline_requests.append(request)
            self._decode_inline_requests(inline_requests)
            self._queue_for_inference(inline_requests)
            for request, executor in slow_requests:
                self._submit_to_executor(request, executor)
            self._decoded.wait_for_capacity(MAX_DECODED_BATCHES * self._max_batch_size)

    def _decode_inline_requests(self, requests: list[InFlightRequest[Context]]) -> None:
        if should_decode_in_parallel([len(request.image_bytes) for request in requests]):
            chunk_size = max(1, len(requests) // (TASKS_PER_DECODE_THREAD * self._decode_pool.thread_count))
            list(self._decode_pool.map(self._decode_request, requests, chunk_size))
            return
        prepared_images = [None] * len(requests)
        if self._decode_processes:
            image_files = [request.image_bytes for request in requests]  # Empty, and so invalid, if failed.
            prepared_images = self._decode_processes.prepare_images(image_files)
        for request, prepared_image in zip(requests, prepared_images, strict=True):
            if prepared_image is None:
                self._decode_request(request)
            else:
                request.prepared_image = prepared_image
                request.image_bytes = b""

    def _select_executor(
        self, request: InFlightRequest[Context]
    ) -> BoundedExecutor[InFlightRequest[Context]] | None:
        """Return None for a request that is quick to decode or to refuse."""
        if request.result is not None:
            return None
        if request.uri is None:
            return self._large_image_executor if is_large_image(request.image_bytes) else None
        try:
            uri = parse_uri(request.uri)
        except InvalidUriError:
            return None
        # A URI may also use the real path of a prefix that is a symbolic link.
        default_executor = next(iter(self._uri_executors.values()), None)
        return next(
            (executor for prefix, executor in self._uri_executors.items() if prefix.contains(uri)),
            default_executor,
        )

    def _submit_to_executor(
        self, request: InFlightRequest[Context], executor: BoundedExecutor[InFlightRequest[Context]]
    ) -> None:
        request.executor = executor
        if not executor.submit_request(request, len(request.image_bytes), request.sent_time):
            request.executor = None
            request.image_bytes = b""
            request.result = executor.overload_message
            self._queue_for_inference([request])

    def _fetch_in_executor(self, request: InFlightRequest[Context]) -> None:
        self._fetch_image(request)
        uri_executor = request.executor
        if uri_executor and request.result is None and is_large_image(request.image_bytes):
            self._submit_to_executor(request, self._large_image_executor)
            uri_executor.release_request(request)
        else:
            self._decode_in_executor(request)

    def _decode_in_executor(self, request: InFlightRequest[Context]) -> None:
        self._decode_request(request)
        self._queue_for_inference([request])

    def _fetch_image(self, request: InFlightRequest[Context]) -> None:
        """Replace the `uri` of a request that has not failed with its content, or set its error."""
        if request.uri is not None and request.result is None:
            try:
                request.image_bytes = self._uri_fetcher.fetch_with_retry(request.uri, self._closed)
                request.uri = None
            except Exception as error:
                request.result = format_error(error)

    def _decode_request(self, request: InFlightRequest[Context]) -> None:
        if request.uri is not None:
            self._fetch_image(request)
        image_bytes = request.image_bytes
        request.image_bytes = b""
        if request.result is not None:
            return
        try:
            request.prepared_image = call_with_probe(
                self._model, lambda: self._model.prepare_image(image_bytes)
            )
        except ModelFailureError:
            raise
        except Exception as error:
            request.result = format_error(error)

    def _queue_for_inference(self, requests: list[InFlightRequest[Context]]) -> None:
        if requests:
            self._on_decoded(requests)
            self._decoded.put_items(requests)

    def _run_inference_stage(self) -> None:
        # Each batch takes whatever is decoded, so batches grow under load and add no latency when idle.
        while requests := self._decoded.take_batch(self._max_batch_size, self._linger_seconds):
            valid_requests = [request for request in requests if request.result is None]
            results = self._predict_when_ready(valid_requests) if valid_requests else []
            if results is None:
                return
            for request, result in zip(valid_requests, results, strict=True):
                request.result = result
                request.prepared_image = None
            self._completed.put_items(requests)
            self._completed.wait_for_capacity(MAX_COMPLETED_BATCHES * self._max_batch_size)

    def _predict_when_ready(
        self, requests: Sequence[InFlightRequest[Context]]
    ) -> list[Prediction | SpromptsError] | None:
        """Wait until the model can predict, and return the results, or None if the pipeline is closed first.

        A rollback may deactivate the last session while requests are in flight. They then wait for a new
        session, as unread requests do, instead of failing.
        """
        while not self._closed.is_set():
            if self._model.is_ready:
                start_time = time.perf_counter()
                results = self._predict_batch(requests)
                self._metrics.record_forward_pass(time.perf_counter() - start_time)
                lacked_session = any(isinstance(result, NoSessionError) for result in results)
                if not lacked_session or self._model.is_ready:
                    return results
            self._closed.wait(MODEL_READY_POLL_SECONDS)
        return None

    def _predict_batch(
        self, requests: Sequence[InFlightRequest[Context]]
    ) -> list[Prediction | SpromptsError]:
        def predict_images() -> list[Prediction | SpromptsError]:
            results = self._model.predict(
                [request.prepared_image for request in requests], [request.domain for request in requests]
            )
            check_finite_predictions(results)
            return results

        try:
            return predict_images() if len(requests) > 1 else call_with_probe(self._model, predict_images)
        except ModelFailureError:
            raise
        except NoSessionError as error:
            return [error] * len(requests)
        except Exception as error:
            if len(requests) == 1:
                logger.exception("The model failed on request %r.", requests[0].id)
                return [SpromptsError(f"The model failed: {format_error(error)}")]
        # Bisection recovers from an out-of-memory error, and isolates an image on which the model fails.
        midpoint = len(requests) // 2
        return self._predict_batch(requests[:midpoint]) + self._predict_batch(requests[midpoint:])

    def _run_output_stage(self) -> None:
        while requests := self._completed.take_batch(sys.maxsize):
            self._on_completed(requests)
            for request in requests:
                if request.executor:
                    request.executor.release_request(request)
