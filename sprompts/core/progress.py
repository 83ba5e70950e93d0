"""Progress callbacks of long-running operations. An exception from a callback cancels the operation."""

from collections.abc import Callable

ProgressCallback = Callable[[str, float], None]
"""Receives a description of the current stage and its completed fraction, from 0 to 1."""

FractionCallback = Callable[[float], None]
"""Receives the completed fraction of an operation that has one stage, from 0 to 1."""
