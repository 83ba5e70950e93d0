"""Decides whether a predicted label agrees with the true label."""

from functools import lru_cache

from sprompts.core.names import get_name_key
from sprompts.core.prediction import ANOMALY_LABEL

_get_cached_name_key = lru_cache(4096)(get_name_key)


def is_correct_label(true_label: str, label: str, normal_class: str | None = None) -> bool:
    """Return whether the predicted `label` is correct, ignoring differences of spelling such as case.

    From a session with a `normal_class`, `ANOMALY_LABEL` stands for every other class.

    >>> is_correct_label("dent", "anomaly", "ok"), is_correct_label("OK", "anomaly", "ok")
    (True, False)
    >>> is_correct_label("dent", "anomaly")
    False
    """
    if is_same_label(true_label, label):
        return True
    if normal_class is None:
        return False
    return is_same_label(label, ANOMALY_LABEL) and not is_same_label(true_label, normal_class)


def is_same_label(first: str, second: str) -> bool:
    """Compare two labels, ignoring differences of spelling such as case."""
    return first == second or _get_cached_name_key(first) == _get_cached_name_key(second)
