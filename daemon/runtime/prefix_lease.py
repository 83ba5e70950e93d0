"""Keeps a topic prefix for one registry, so that two projects never consume each other's messages."""

import logging
import os
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace

from sprompts.daemon.kafka.admin import TopicAdmin, open_topic_admin
from sprompts.daemon.kafka.prefix_state import PrefixOwner, PrefixState
from sprompts.daemon.runtime.progress_recovery import recover_handled_positions
from sprompts.daemon.runtime.worker import Worker, format_error
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry

logger = logging.getLogger(__name__)

RENEWAL_INTERVAL_SECONDS = 2.0
# An owner counts as stopped after this long without a renewal. The shorter timeout follows a clean stop, and
# lets the registry's other daemons, if any, renew.
OWNER_TIMEOUT_SECONDS = 20.0
RELEASED_OWNER_TIMEOUT_SECONDS = 5.0
OWNER_POLL_SECONDS = 0.25
# Kafka has no compare-and-set. Of two registries that claim at once, the earlier sees the later in this time.
CLAIM_CONFIRMATION_SECONDS = 0.1
POSITION_RENEWAL_INTERVAL_SECONDS = 3_600
RELEASE_TIMEOUT_SECONDS = 3
# These two keep the owner within the broker's limit of 4,096 characters of commit metadata.
MAX_SUPERSEDED_COUNT = 50
MAX_DESCRIPTION_LENGTH = 250

_REMEDY = "Give this project its own prefix, with --topic-prefix or SPROMPTS_TOPIC_PREFIX"


class PrefixConflictError(SpromptsError):
    """The prefix belongs to another registry. A retry cannot succeed."""


class PrefixLease(Worker):
    """Claims `settings.topic_prefix` for `registry`, then starts `dependents` and keeps renewing the claim.

    If the prefix belongs to another registry, at the start or later, it stops `dependents` and itself, and
    calls `on_conflict`.
    """

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        dependents: Sequence[Worker],
        on_conflict: Callable[[SpromptsError], None],
    ) -> None:
        super().__init__("prefix")
        self._settings = settings
        self._registry = registry
        self._dependents = dependents
        self._on_conflict = on_conflict
        self._is_acquired = False
        self._owner = PrefixOwner(
            registry_uuid=registry.uuid,
            inode=os.stat(str(registry.engine.url.database)).st_ino if registry.is_sqlite else None,
            description=f"{registry.location} (host {socket.gethostname()})"[-MAX_DESCRIPTION_LENGTH:],
        )

    def run_until_stopped(self) -> None:
        try:
            with open_topic_admin(self._settings) as admin:
                admin.ensure_topics(admin.topics)
                state = PrefixState(admin, self._settings.topic_prefix)
                if self._is_acquired or self._acquire_prefix(admin, state):
                    self._hold_prefix(state)
        except PrefixConflictError as error:
            self._set_dependents_error(str(error))
            for worker in (self, *self._dependents):
                worker.stop()
            self._on_conflict(error)
        except Exception as error:
            if not self._is_acquired:
                self._set_dependents_error(format_error(error))
            raise

    def release(self) -> None:
        """Stop renewing. The wait is short, since an unreleased prefix only delays the next owner."""
        self.stop()
        if self.is_alive():
            self.join(RELEASE_TIMEOUT_SECONDS)

    def _acquire_prefix(self, admin: TopicAdmin, state: PrefixState) -> bool:
        """Claim the prefix and start the dependents. Return False if `stop` was called first."""
        previous = state.get_owner()
        if previous is None or not previous.is_same_registry(self._owner):
            if previous is None:
                self._wait_for_foreign_groups(state)
            else:
                self._check_not_superseded(previous)
                previous = self._wait_for_owner_timeout(state, previous)
            if self.stopping.is_set():
                return False
            # Also after another owner: its positions are renewed less often, and expire before its claim.
            recover_handled_positions(self._settings, self._registry, admin, state)
            self._claim_prefix(state, previous)
        self._renew_claim(state)
        state.renew_handled_positions()
        self._is_acquired = True
        self._set_dependents_error(None)
        for worker in self._dependents:
            worker.start()
        return True

    def _hold_prefix(self, state: PrefixState) -> None:
        self.ready.set()
        last_position_renewal_time = time.monotonic()
        while not self.stopping.wait(RENEWAL_INTERVAL_SECONDS):
            self._renew_claim(state)
            if time.monotonic() - last_position_renewal_time > POSITION_RENEWAL_INTERVAL_SECONDS:
                state.renew_handled_positions()
                last_position_renewal_time = time.monotonic()
        self._renew_claim(state, is_released=True)

    def _check_not_superseded(self, owner: PrefixOwner) -> None:
        if self._registry.uuid in owner.superseded_uuids and not self._settings.take_over:
            raise self._build_superseded_error(owner)

    def _wait_for_owner_timeout(self, state: PrefixState, owner: PrefixOwner) -> PrefixOwner:
        """Return the last record of `owner`, once that counts as stopped or the record has been renewed."""
        timeout_seconds = RELEASED_OWNER_TIMEOUT_SECONDS if owner.is_released else OWNER_TIMEOUT_SECONDS
        logger.info(
            "Checking for up to %g s whether a daemon of %s runs.", timeout_seconds, owner.description
        )
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline and not self.stopping.wait(OWNER_POLL_SECONDS):
            current = state.get_owner()
            if current != owner:
                if current and current.is_released and current.is_same_registry(owner):
                    return self._wait_for_owner_timeout(state, current)
                break
        return owner

    def _wait_for_foreign_groups(self, state: PrefixState) -> None:
        """Raise if another registry consumes the topics without a claim, beyond a session timeout."""
        deadline = time.monotonic() + OWNER_TIMEOUT_SECONDS
        while foreign_groups := [
            group_id
            for group_id, is_live in state.list_registry_groups().items()
            if is_live and not group_id.endswith(self._registry.uuid)
        ]:
            if time.monotonic() > deadline:
                raise self._build_in_use_error(f"the consumer group {foreign_groups[0]}")
            if self.stopping.wait(OWNER_POLL_SECONDS):
                return

    def _claim_prefix(self, state: PrefixState, previous: PrefixOwner | None) -> None:
        """Replace `previous` as the owner, unless the record has changed since it was read."""
        if state.get_owner() == previous:
            superseded_uuids = (*previous.superseded_uuids, previous.registry_uuid) if previous else ()
            superseded_uuids = tuple(other for other in superseded_uuids if other != self._registry.uuid)
            claim = replace(self._owner, superseded_uuids=superseded_uuids[-MAX_SUPERSEDED_COUNT:])
            if previous:  # First, so that no takeover lacks its event.
                self._report_takeover(previous)
            state.set_owner(claim)
            time.sleep(CLAIM_CONFIRMATION_SECONDS)

    def _renew_claim(self, state: PrefixState, *, is_released: bool = False) -> None:
        owner = state.get_owner() or self._owner
        if not owner.is_same_registry(self._owner):
            if self._registry.uuid in owner.superseded_uuids and self._is_acquired:
                raise self._build_superseded_error(owner)
            raise self._build_in_use_error(f"the registry at {owner.description}")
        renewal = replace(
            self._owner,
            renewal_id=uuid.uuid4().hex,
            is_released=is_released,
            superseded_uuids=owner.superseded_uuids,
        )
        state.set_owner(renewal)

    def _report_takeover(self, previous: PrefixOwner) -> None:
        prefix = self._settings.topic_prefix
        reason = (
            f"This registry has taken over topic_prefix={prefix} from the registry at "
            f"{previous.description}, which has no running daemon."
        )
        with self._registry.write() as db:
            add_event(
                db,
                "prefix.taken_over",
                prefix=prefix,
                previous_registry=previous.registry_uuid,
                reason=reason,
            )
        logger.warning("%s", reason)

    def _set_dependents_error(self, message: str | None) -> None:
        """Let `/readyz` and `status` attribute `message` to the roles that it keeps from running."""
        for worker in self._dependents:
            worker.last_error = message

    def _build_in_use_error(self, user: str) -> PrefixConflictError:
        return PrefixConflictError(
            f"topic_prefix={self._settings.topic_prefix} is in use by a running daemon of another registry: "
            f"{user}. {_REMEDY}; to add a daemon to that project, use its --home or --database-url."
        )

    def _build_superseded_error(self, owner: PrefixOwner) -> PrefixConflictError:
        return PrefixConflictError(
            f"The registry at {owner.description} has taken over topic_prefix={self._settings.topic_prefix} "
            f"from this one. {_REMEDY}; to take it back, stop that registry's daemons and pass --take-over."
        )
