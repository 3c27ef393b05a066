"""`moorage install`: puts into a cluster what Moorage needs there."""

from pathlib import Path

from moorage_k8s.install.editing import Editor
from moorage_k8s.install.kueue_check import refuse_if_active
from moorage_k8s.install.steps import add, administering, let_adapters_lead, until_in_force


async def install(kubeconfig: Path | None, dry_run: bool = False, *, refuse_unqueued: bool = False) -> list[str]:
    """Returns lines to print, once all of it is in force."""
    lines: list[str] = []
    async with administering(kubeconfig) as api:
        editor = Editor(api, dry_run, lines.append)
        await refuse_if_active(api)
        await add(editor, refuse_unqueued)
        await until_in_force(editor, refuse_unqueued)
        await let_adapters_lead(editor)
    return lines
