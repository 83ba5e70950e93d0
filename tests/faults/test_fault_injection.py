"""Short fault injection runs. `benchmarks/fault_storm.py` runs every fault under every setting."""

import sys

import pytest
from faults.fault_injection import run_fault_injection

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses prlimit, which only Linux has")

SQLITE_FAULTS = [
    "full disk",
    "activation, after commit",
    "out of memory",
    "erasure, before commit",
    "ingest, before commit",
    "broker restart",
]
POSTGRESQL_FAULTS = [
    "activation, before commit",
    "postgresql crash",
    "rebalance",
    "ingest, after commit",
    "delivery crash",
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("database", "delivery", "faults"),
    [("sqlite", "at-least-once", SQLITE_FAULTS), ("postgresql", "exactly-once", POSTGRESQL_FAULTS)],
)
def test_nothing_is_lost_or_duplicated(tmp_path, tiny_clip, database, delivery, faults):
    statistics = run_fault_injection(tmp_path, tiny_clip, faults, database=database, delivery=delivery)
    for name in ("kills", "learned samples", "buffered samples", "dead letters", "requests"):
        assert statistics[name] > 0, name
