"""The examples in docstrings run as doctests."""

import doctest
import importlib
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[1]
MODULES_WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts)
    for path in (REPOSITORY / "sprompts").rglob("*.py", recurse_symlinks=True)
    if b">>> " in path.read_bytes()
)


@pytest.mark.parametrize("module_name", MODULES_WITH_EXAMPLES)
def test_docstring_examples_pass(module_name):
    results = doctest.testmod(importlib.import_module(module_name))
    assert results.attempted
    assert not results.failed
