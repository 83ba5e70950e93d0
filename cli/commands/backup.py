"""`sprompts backup` and `sprompts restore`, which are safe beside running daemons."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sprompts.cli import output
from sprompts.cli.commands.sessions import DryRunFlag, OverwriteFlag
from sprompts.cli.flags import REGISTRY_SETTINGS, JsonFlag, ReasonOption, YesFlag, add_settings_flags
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry

if TYPE_CHECKING:
    from sprompts.storage.backup.restore import RestorePlan

BackupFileArgument = Annotated[Path, typer.Argument(metavar="FILE", help="The backup, such as backup.db.")]
IncludeRemovedFlag = Annotated[
    bool,
    typer.Option(
        "--include-removed", help="Also bring back what was deleted, rolled back or discarded since."
    ),
]
ForceFlag = Annotated[
    bool, typer.Option("--force", help="Accept another registry's backup although this one has sessions.")
]


@add_settings_flags(*REGISTRY_SETTINGS)
def back_up_registry(
    settings: Settings,
    path: BackupFileArgument,
    overwrite: OverwriteFlag = False,
    reason: ReasonOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a snapshot of the whole registry to one file."""
    from sprompts.storage.backup.file import write_backup

    with Registry(settings.get_registry_url()) as registry:
        summary = write_backup(registry, path, overwrite=overwrite, reason=reason)
    message = (
        f"Wrote revision {summary.revision} of {registry.location} to {path} "
        f"(sessions: {summary.session_count}, batches: {summary.batch_count}, bytes: {summary.byte_count:,})."
    )
    output.print_result({"file": str(path), **summary.to_json()}, message, as_json=as_json)


@add_settings_flags(*REGISTRY_SETTINGS)
def restore_registry(
    settings: Settings,
    path: BackupFileArgument,
    include_removed: IncludeRemovedFlag = False,
    force: ForceFlag = False,
    dry_run: DryRunFlag = False,
    reason: ReasonOption = None,
    assume_yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Activate a backup's sessions, and add its sessions and batches that the registry lacks."""
    from sprompts.storage.backup import restore
    from sprompts.storage.backup.file import open_backup

    with (
        Registry(settings.get_registry_url()) as registry,
        open_backup(path, registry, settings.ensure_private_home()) as backup,
    ):
        plan = restore.plan_restore(registry, backup, include_removed=include_removed, force=force)
        record = {"file": str(path), **plan.to_json(), "in_service": list(plan.sessions.active_ids)}
        effects = _describe_plan(plan)
        if dry_run:
            output.print_result(
                {"dry_run": True, **record}, f"Nothing was changed. {effects}", as_json=as_json
            )
            return
        output.confirm_action(f"{effects} Restore {path}?", assume_yes=assume_yes)
        _, revision = restore.restore_backup(
            registry,
            backup,
            path.name,
            include_removed=include_removed,
            force=force,
            reason=reason,
            confirmed_plan=plan,
        )
    output.print_result(
        {**record, "revision": revision}, f"Revision {revision} restored {path}. {effects}", as_json=as_json
    )


def _describe_plan(plan: RestorePlan) -> str:
    ids_by_label: dict[str, Sequence[int]] = {
        "Sessions rolled back (`sessions restore ID` reactivates one)": plan.sessions.change.rolled_back_ids,
        "Sessions deleted, as in the backup": plan.sessions.deleted_ids,
        "Sessions that stay deleted or rolled back (see --include-removed)": plan.sessions.excluded_ids,
        "Batches that stay discarded (see --include-removed)": plan.batches.excluded_ids,
    }
    active_ids = output.format_cell(plan.sessions.active_ids or "none")
    sentences = [f"Active sessions after the restore: {active_ids}."]
    sentences += [f"{label}: {output.format_cell(ids)}." for label, ids in ids_by_label.items() if ids]
    if not plan.is_backup_known:
        sentences.append(
            "Messages that another registry handled after the backup are skipped, with a data.skipped event; "
            "`sprompts serve --replay` reads them again."
        )
    return " ".join(sentences)
