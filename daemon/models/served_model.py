"""A model whose revision may have corrupt sessions, and the responses to the requests that those affect."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sprompts.core.names import get_name_key
from sprompts.core.prediction import Prediction
from sprompts.errors import CorruptSessionError, SpromptsError

if TYPE_CHECKING:
    from sprompts.model import Model

MAX_NOVELTY_WITH_CORRUPT_SESSION = 1.15
"""Above this novelty, a routed image is assumed to belong to a domain whose session is corrupt. The margin
over 1 spares the few percent of the other domains' own images that are novel."""


class CorruptDomain(NamedTuple):
    name: str
    error: CorruptSessionError


type CorruptDomains = Mapping[str, CorruptDomain]
"""The domains whose active session cannot be loaded, by name key."""


class ServedModel:
    """Predicts with `model`, but returns an error where another session would replace a corrupt one.

    Attributes:
        corrupt_domains: Replaced, never mutated, by the `RevisionWatcher`.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.corrupt_domains: CorruptDomains = {}
        self._changed = threading.Event()

    @property
    def batch_size(self) -> int:
        return self._model.batch_size

    @property
    def is_ready(self) -> bool:
        """Whether some request can get a prediction. Zero-shot classes do not replace corrupt sessions."""
        return bool(self._model.sessions) if self.corrupt_domains else self._model.is_ready

    def notify_change(self) -> None:
        """End the current or the next `wait_for_change`."""
        self._changed.set()

    def wait_for_change(self, timeout_seconds: float) -> None:
        """Block one thread until `is_ready` may have changed, or `timeout_seconds` have passed."""
        self._changed.wait(timeout_seconds)
        self._changed.clear()

    def describe_corruption(self) -> str | None:
        """Return which domains are not served and why, or None if all are."""
        return _describe_domains(self.corrupt_domains) or None

    def describe_outage(self) -> str | None:
        """Return the cause if every active session is corrupt, and otherwise None."""
        corruption = self.describe_corruption()
        return f"No active session can be loaded. {corruption}" if corruption and not self.is_ready else None

    def probe_backbone(self) -> None:
        self._model.probe_backbone()

    def prepare_image(self, image: bytes) -> Any:
        return self._model.prepare_image(image)

    def get_image_preparer(self) -> Callable[[bytes], Any]:
        return self._model.get_image_preparer()

    def predict(
        self, images: Sequence[Any], domains: Sequence[str | None]
    ) -> list[Prediction | SpromptsError]:
        """Return a result for each of `images`, as `Model.predict` does."""
        earlier_corrupt_domains = self.corrupt_domains
        results = self._model.predict(images, domains)
        # The revision may change during the call.
        if corrupt_domains := {**earlier_corrupt_domains, **self.corrupt_domains}:
            return [
                _check_result(result, domain, corrupt_domains)
                for result, domain in zip(results, domains, strict=True)
            ]
        return results


def _check_result(
    result: Prediction | SpromptsError, requested_domain: str | None, corrupt_domains: CorruptDomains
) -> Prediction | SpromptsError:
    """Return `result`, or an error if its request is, or probably is, for one of `corrupt_domains`."""
    if requested_domain is not None:
        corrupt_domain = corrupt_domains.get(get_name_key(requested_domain))
        return corrupt_domain.error if corrupt_domain and not isinstance(result, Prediction) else result
    if isinstance(result, Prediction) and (
        result.novelty is None or result.novelty > MAX_NOVELTY_WITH_CORRUPT_SESSION
    ):
        return SpromptsError(f"The image resembles no served domain. {_describe_domains(corrupt_domains)}")
    return result


def _describe_domains(corrupt_domains: CorruptDomains) -> str:
    return " ".join(f"The domain {name!r} is not served: {error}" for name, error in corrupt_domains.values())
