"""`sprompts sessions`: inspects, activates, deactivates, deletes, prunes, exports and imports sessions."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sprompts.cli import output
from sprompts.cli.flags import REGISTRY_SETTINGS, JsonFlag, ReasonOption, YesFlag, add_settings_flags
from sprompts.core.printable import escape_unprintable
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry
from sprompts.storage.sessions import history, lineage, pruning, queries, revisions

if TYPE_CHECKING:
    from sprompts.storage.sessions.transfer import ImportResult

app = typer.Typer(help="List, roll back, restore, delete, prune, export and import sessions.")

SESSION_COLUMNS = ("id", "domain", "status", "samples", "classes", "parent", "created", "reason")
HISTORY_COLUMNS = ("revision", "time", "action", "session", "domain", "added", "removed", "actor", "reason")

SessionIdArgument = Annotated[int, typer.Argument(metavar="ID", help="A session id from `sessions list`.")]
RollbackIdArgument = Annotated[
    int | None, typer.Argument(metavar="[ID]", help="Default: the most recently activated session.")
]
RollbackToOption = Annotated[
    int | None, typer.Option("--to", metavar="ID", help="Deactivate all sessions activated after this one.")
]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")]
ExportFileArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="The export file, such as sessions.safetensors.")
]
ExportIdsArgument = Annotated[
    list[int] | None, typer.Argument(metavar="[ID]...", help="Default: the active sessions.")
]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")]
SkipPrunedFlag = Annotated[
    bool, typer.Option("--skip-pruned", help="Go past pruned sessions, to an older session or to none.")
]
IncludeDeletedFlag = Annotated[
    bool, typer.Option("--include-deleted", help="Also import sessions that this registry has deleted.")
]
KeepOption = Annotated[
    int | None,
    typer.Option("--keep", metavar="N", min=0, help="Replaced sessions to keep. Default: rollback_depth."),
]
DomainOption = Annotated[str | None, typer.Option("--domain", metavar="NAME", help="Default: all domains.")]


@app.command("list")
@add_settings_flags(*REGISTRY_SETTINGS)
def list_sessions(settings: Settings, as_json: JsonFlag = False) -> None:
    """List all sessions with their status."""
    with Registry(settings.get_registry_url()) as registry:
        sessions = queries.list_sessions(registry)
    if as_json:
        output.print_json([session.to_json() for session in sessions])
        return
    records = [
        {
            **session.to_json(),
            "status": f"{session.status} (pruned)" if session.is_pruned else session.status,
            "classes": len(session.classes),
        }
        for session in sessions
    ]
    output.print_records(records, SESSION_COLUMNS, empty_message="No session has been trained yet.")


@app.command("show")
@add_settings_flags(*REGISTRY_SETTINGS)
def show_session(settings: Settings, session_id: SessionIdArgument, as_json: JsonFlag = False) -> None:
    """Show a session's classes, training details and live metrics."""
    from sprompts.storage.monitoring.live_metrics import load_live_metrics

    with Registry(settings.get_registry_url()) as registry:
        session = queries.get_session(registry, session_id)
        with registry.read() as db:
            live_metrics = load_live_metrics(db, [session_id], include_class_metrics=True).get(session_id)
    record = {**session.to_json(), "live": live_metrics.to_json() if live_metrics else None}
    if as_json:
        output.print_json(record)
    else:
        output.print_fields(record)


@app.command("rollback")
@add_settings_flags(*REGISTRY_SETTINGS)
def roll_back_sessions(
    settings: Settings,
    session_id: RollbackIdArgument = None,
    to_session_id: RollbackToOption = None,
    skip_pruned: SkipPrunedFlag = False,
    dry_run: DryRunFlag = False,
    reason: ReasonOption = None,
    assume_yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Deactivate a session and the sessions that inherit from it."""
    with Registry(settings.get_registry_url()) as registry:
        plan = revisions.plan_rollback(
            registry, session_id, to_session_id=to_session_id, skip_pruned=skip_pruned
        )
        deactivated = _describe_sessions(registry, plan.rolled_back_ids)
        reactivation = _describe_reactivation(registry, plan.activated_ids)
        _warn_of_unserved_domains(registry, plan)
        if dry_run:
            active_ids = plan.apply_to(revisions.get_current_revision(registry).session_ids)
            remaining = _describe_sessions(registry, active_ids) or "no session"
            output.print_result(
                {"dry_run": True, **plan.to_json(), "in_service": active_ids},
                f"This would deactivate {deactivated}{reactivation}, leaving {remaining} active.",
                as_json=as_json,
            )
            return
        output.confirm_action(f"Deactivate {deactivated}{reactivation}?", assume_yes=assume_yes)
        change = revisions.roll_back_sessions(
            registry,
            session_id,
            to_session_id=to_session_id,
            skip_pruned=skip_pruned,
            reason=reason,
            confirmed_plan=plan,
        )
        output.print_result(change.to_json(), _describe_change(registry, change), as_json=as_json)


@app.command("restore")
@add_settings_flags(*REGISTRY_SETTINGS)
def restore_session(
    settings: Settings, session_id: SessionIdArgument, reason: ReasonOption = None, as_json: JsonFlag = False
) -> None:
    """Reactivate an earlier session, replacing its domain's active session."""
    with Registry(settings.get_registry_url()) as registry:
        change = revisions.restore_session(registry, session_id, reason=reason)
        output.print_result(change.to_json(), _describe_change(registry, change), as_json=as_json)


@app.command("delete")
@add_settings_flags(*REGISTRY_SETTINGS)
def delete_session(
    settings: Settings,
    session_id: SessionIdArgument,
    dry_run: DryRunFlag = False,
    reason: ReasonOption = None,
    assume_yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Permanently erase the tensors and statistics of a session and of those that inherit from it."""
    from sprompts.storage.sessions import deletion

    with Registry(settings.get_registry_url()) as registry:
        plan = deletion.plan_deletion(registry, session_id)
        deleted = _describe_sessions(registry, plan.deleted_ids)
        effect = (
            f"permanently erase {deleted or 'nothing'}{_describe_reactivation(registry, plan.activated_ids)}"
        )
        if plan.rollback:
            _warn_of_unserved_domains(registry, plan.rollback)
        if dry_run:
            output.print_result({"dry_run": True, **plan.to_json()}, f"This would {effect}.", as_json=as_json)
            return
        if plan.deleted_ids:
            # Printed separately from the prompt, so that the log of a script also lists the sessions.
            print(escape_unprintable(f"This will {effect}."), file=sys.stderr)
            output.confirm_action("Continue?", assume_yes=assume_yes)
        result = deletion.delete_session(registry, session_id, reason=reason, confirmed_plan=plan)
        message = f"Erased {deleted}." if plan.deleted_ids else f"Session {session_id} is already deleted."
        if plan.activated_ids:
            message += f" Reactivated {_describe_sessions(registry, plan.activated_ids)}."
        output.print_result(result.to_json(), message, as_json=as_json)


@app.command("prune")
@add_settings_flags(*REGISTRY_SETTINGS)
def prune_sessions(
    settings: Settings,
    keep_count: KeepOption = None,
    domain: DomainOption = None,
    dry_run: DryRunFlag = False,
    reason: ReasonOption = None,
    assume_yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Free the tensors of each domain's old inactive sessions, which then cannot be reactivated."""
    with Registry(settings.get_registry_url()) as registry:
        if keep_count is None:
            keep_count = settings.rollback_depth or pruning.get_rollback_depth(registry)
        plan = pruning.plan_pruning(registry, keep_count, domain=domain)
        pruned = _describe_sessions(registry, plan.pruned_ids) or "no session"
        subject = f"{pruned}, freeing {plan.byte_count:,} bytes"
        if dry_run:
            record = {"dry_run": True, **plan.to_json()}
            output.print_result(record, f"This would prune {subject}.", as_json=as_json)
            return
        if plan.pruned_ids:
            output.confirm_action(f"Permanently prune {subject}?", assume_yes=assume_yes)
        pruning.prune_sessions(registry, keep_count, domain=domain, reason=reason, confirmed_plan=plan)
    output.print_result(plan.to_json(), f"Pruned {subject}.", as_json=as_json)


@app.command("export")
@add_settings_flags(*REGISTRY_SETTINGS)
def export_sessions(
    settings: Settings,
    path: ExportFileArgument,
    session_ids: ExportIdsArgument = None,
    overwrite: OverwriteFlag = False,
    reason: ReasonOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write sessions to a file, for another registry or for Python."""
    from sprompts.storage.sessions import transfer

    with Registry(settings.get_registry_url()) as registry:
        exported_ids = transfer.export_sessions(
            registry, path, session_ids or (), overwrite=overwrite, reason=reason
        )
    noun = "sessions" if len(exported_ids) > 1 else "session"
    message = f"Wrote {noun} {output.format_cell(exported_ids)} to {path}."
    output.print_result({"file": str(path), "sessions": exported_ids}, message, as_json=as_json)


@app.command("import")
@add_settings_flags(*REGISTRY_SETTINGS, "backbone", "activation")
def import_sessions(
    settings: Settings,
    path: ExportFileArgument,
    include_deleted: IncludeDeletedFlag = False,
    reason: ReasonOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Activate a file's sessions, each replacing its domain's active one, or hold them for approval."""
    from sprompts.daemon.operations import session_import

    with Registry(settings.get_registry_url()) as registry:
        results = session_import.import_sessions(
            settings, registry, path, reason, include_deleted=include_deleted
        )
        if any(result.imported for result in results):
            pruning.apply_rollback_depth(registry, settings.rollback_depth)
    if as_json:
        output.print_json([result.to_json() for result in results])
        return
    for result in results:
        output.print_line(_describe_import(result))


@app.command("approve")
@add_settings_flags(*REGISTRY_SETTINGS)
def approve_session(
    settings: Settings, session_id: SessionIdArgument, reason: ReasonOption = None, as_json: JsonFlag = False
) -> None:
    """Activate a rejected or held session, overriding the gate."""
    from sprompts.storage.batches import approval

    with Registry(settings.get_registry_url()) as registry:
        change = approval.approve_session(registry, session_id, reason=reason)
        pruning.apply_rollback_depth(registry, settings.rollback_depth)
    replacement = "".join(f", replacing session {replaced_id}" for replaced_id in change.plan.replaced_ids)
    message = f"Revision {change.revision} activated session {session_id}{replacement}."
    output.print_result(change.to_json(), message, as_json=as_json)


@app.command("history")
@add_settings_flags(*REGISTRY_SETTINGS)
def show_history(settings: Settings, as_json: JsonFlag = False) -> None:
    """List every action on the sessions with its actor, time and reason, oldest first."""
    with Registry(settings.get_registry_url()) as registry:
        records = [entry.to_json() for entry in history.list_history(registry)]
    output.print_records(records, HISTORY_COLUMNS, empty_message="The history is empty.", as_json=as_json)


def _warn_of_unserved_domains(registry: Registry, plan: lineage.ChangePlan) -> None:
    """Name on stderr each domain that `plan` leaves without a session because its older ones are pruned."""
    with registry.read() as db:
        graph = queries.read_session_graph(db)
    for session_id in lineage.find_unserved_by_pruning(graph, plan):
        domain = queries.get_session(registry, session_id).domain
        warning = f"Warning: this leaves {domain} with no active session; its earlier sessions are pruned."
        print(escape_unprintable(warning), file=sys.stderr)


def _describe_change(registry: Registry, change: revisions.RevisionChange) -> str:
    ids_by_verb = {
        "deactivated": change.plan.rolled_back_ids,
        "reactivated": change.plan.activated_ids,
        "replaced": change.plan.replaced_ids,
    }
    clauses = [f"{verb} {_describe_sessions(registry, ids)}" for verb, ids in ids_by_verb.items() if ids]
    return f"Revision {change.revision} {' and '.join(clauses)}."


def _describe_reactivation(registry: Registry, session_ids: Sequence[int]) -> str:
    """Return a clause to append to a sentence, or empty text if `session_ids` is empty."""
    return f" and reactivate {_describe_sessions(registry, session_ids)}" if session_ids else ""


def _describe_sessions(registry: Registry, session_ids: Sequence[int]) -> str:
    return ", ".join(
        f"session {session_id} ({queries.get_session(registry, session_id).domain})"
        for session_id in session_ids
    )


def _describe_import(result: ImportResult) -> str:
    subject = f"Session {result.id} ({result.domain})"
    if result.status == "deleted":
        return (
            f"{subject} was deleted here, so the file's session of that domain is skipped; "
            "--include-deleted imports it."
        )
    if result.imported and result.status == "held":
        return f"{subject} is held; `sprompts sessions approve {result.id}` activates it."
    if not result.imported:
        return f"{subject} is already in the registry, and remains {result.status.replace('_', ' ')}."
    replacement = f", replacing session {result.replaced_id}" if result.replaced_id else ""
    return f"{subject} is active{replacement}."
