"""The limits of an executor: when it makes its caller wait, and when it rejects a request."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sprompts.daemon.serving import bounded_executor
from sprompts.daemon.serving.bounded_executor import BoundedExecutor, ExecutorLimits

LIMITS = ExecutorLimits(thread_count=1, max_requests=3, max_bytes=100, max_started=3)


class BlockingHandler:
    def __init__(self):
        self.started = queue.Queue()
        self.permits = threading.Semaphore(0)

    def __call__(self, request):
        self.started.put(request)
        self.permits.acquire(timeout=60)


@pytest.fixture
def handler(monkeypatch):
    monkeypatch.setattr(bounded_executor, "OVERLOAD_SECONDS", 0.01)
    monkeypatch.setattr(bounded_executor, "OVERLOAD_POLL_SECONDS", 0.01)
    handler = BlockingHandler()
    yield handler
    handler.permits.release(10)


def fill_executor(executor, handler, byte_counts):
    """Submit a request for each of `byte_counts`, all sent at time 0. Return the first once it starts."""
    assert executor.submit_request(object(), byte_counts[0], sent_time=0)
    first_request = handler.started.get(timeout=60)
    for byte_count in byte_counts[1:]:
        assert executor.submit_request(object(), byte_count, sent_time=0)
    return first_request


def assert_waits_for_release(executor, request, sent_time):
    with ThreadPoolExecutor(1) as pool:
        submission = pool.submit(executor.submit_request, object(), 1, sent_time)
        with pytest.raises(TimeoutError):
            submission.result(0.15)
        executor.release_request(request)
        assert submission.result(60)


@pytest.mark.parametrize("byte_counts", [(1, 1, 1), (50, 50)], ids=["request limit", "byte limit"])
def test_a_sustained_overload_is_rejected_and_reported(handler, byte_counts):
    with closing(BoundedExecutor("large images", LIMITS, handler)) as executor:
        first_request = fill_executor(executor, handler, byte_counts)
        assert executor.describe_congestion() is None
        assert not executor.submit_request(object(), 1, sent_time=0.02)
        assert "overloaded: large images" in executor.describe_congestion()
        executor.release_request(first_request)
        assert executor.submit_request(object(), 1, sent_time=0.03)


@pytest.mark.parametrize("sent_time", [0, 3600], ids=["burst", "shrinking backlog"])
def test_a_full_executor_that_will_catch_up_rejects_nothing(handler, sent_time):
    with closing(BoundedExecutor("large images", LIMITS, handler)) as executor:
        assert_waits_for_release(executor, fill_executor(executor, handler, (1, 1, 1)), sent_time)


def test_an_executor_that_waits_for_the_model_rejects_nothing(handler):
    with closing(BoundedExecutor("large images", LIMITS._replace(max_started=1), handler)) as executor:
        first_request = fill_executor(executor, handler, (1, 1, 1))
        handler.permits.release()
        while executor._backlog:
            time.sleep(0.01)
        assert_waits_for_release(executor, first_request, sent_time=0.02)


def test_a_slow_queue_is_reported_and_discarding_it_frees_its_capacity(handler, monkeypatch):
    monkeypatch.setattr(bounded_executor, "REPORTED_WAIT_SECONDS", 1e-9)
    with closing(BoundedExecutor("large images", LIMITS, handler)) as executor:
        fill_executor(executor, handler, (1, 1, 98))
        assert "2 large images are queued" in executor.describe_congestion()
        executor.discard_queued_requests()
        assert executor.describe_congestion() is None
        assert executor.submit_request(object(), 99, sent_time=0.02)
