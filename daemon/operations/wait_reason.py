"""Determines from the daemon's registry why prediction requests receive no response."""

from sprompts.daemon.runtime.loading import LOADING_MESSAGE
from sprompts.daemon.runtime.status_messages import describe_finding
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.storage.registry import Registry
from sprompts.storage.status.findings import NoActiveSession, find_request_blocker
from sprompts.storage.status.snapshot import RegistryStatus, get_status


def get_wait_reason(settings: Settings) -> str | None:
    """Return a sentence that says why requests are not being processed. Never creates or migrates a registry.

    Returns None if nothing blocks requests, or if the registry is missing, unreachable or has another schema
    revision.
    """
    if not settings.has_registry():
        return None
    try:
        with Registry(settings.get_registry_url(), migrate=False) as registry:
            return _describe_wait_reason(get_status(registry))
    except SpromptsError:
        return None


def _describe_wait_reason(status: RegistryStatus) -> str | None:
    """Prefer a transient cause (loading or training) to one that requires action by the user."""
    predictors = [daemon for daemon in status.daemons if "predict" in daemon.roles]
    if predictors and all(daemon.last_error == LOADING_MESSAGE for daemon in predictors):
        return LOADING_MESSAGE
    if predictors and all("predict" in daemon.failing_workers for daemon in predictors):
        return predictors[0].last_error
    blocker = find_request_blocker(status)
    training_domains = [batch.domain for batch in status.batches if batch.status == "learning"]
    if training_domains and isinstance(blocker, NoActiveSession):
        return f"The first session, for {training_domains[0]}, is being trained."
    return None if blocker is None else describe_finding(blocker)
