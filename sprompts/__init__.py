"""An image classifier that keeps learning: one prompt session per domain on a frozen vision transformer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sprompts.errors import SpromptsError

if TYPE_CHECKING:
    from sprompts.daemon.client.client import Client
    from sprompts.model import Model

__all__ = ["Client", "Model", "SpromptsError"]

# Imported on first access, so that `Client` does not load torch, `Model` does not load kafka-python,
# and the CLI starts without either.
_LAZY_EXPORT_MODULES = {"Client": "sprompts.daemon.client.client", "Model": "sprompts.model"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORT_MODULES[name]), name)
