"""Ordering, read-ahead and error propagation of the decode thread pool."""

import pytest

from sprompts.data.decode_pool import DecodePool


@pytest.fixture
def pool():
    with DecodePool(thread_count=3) as pool:
        yield pool


@pytest.mark.parametrize("chunk_size", [1, 4, 100])
def test_map_preserves_order(pool, chunk_size):
    assert list(pool.map(str, range(10), chunk_size)) == list("0123456789")


def test_map_bounded_reads_ahead_by_the_thread_count(pool):
    items = iter(range(10))
    results = pool.map_bounded(str, items)
    assert next(results) == "0"
    assert next(items) == 3
    assert list(results) == list("12456789")


def test_prefetch_reads_ahead_by_one_batch(pool):
    items = iter(range(12))
    batches = pool.prefetch_batches(abs, items, batch_size=4)
    assert next(batches) == [0, 1, 2, 3]
    assert next(items) == 8
    assert list(batches) == [[4, 5, 6, 7], [9, 10, 11]]


def test_error_is_raised_with_the_batch_that_caused_it(pool):
    batches = pool.prefetch_batches(int, ["1", "2", "not a number"], batch_size=2)
    assert next(batches) == [1, 2]
    with pytest.raises(ValueError, match="not a number"):
        next(batches)
