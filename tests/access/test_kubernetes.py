"""Tokens that a real API server checks, and labels that ask for another team's queue."""

import asyncio

import pytest

from moorage.model.workload import WaitCause
from tests.support.adapter_rights import NAMESPACE, adapter_kubeconfig
from tests.support.commands import ANY_PORTS, background, refusal, succeed
from tests.support.k8s_objects import QUEUE_NAME, cluster_queue, job, kueue, labelled, native, pod
from tests.support.scene import scene_on, with_one_queue

pytestmark = pytest.mark.slow


def test_a_token_that_kubernetes_knows_has_the_role_of_its_name_or_group(
    installed_plane, secrets, database_url, tmp_path
):
    adapter_kubeconfig(installed_plane)
    reviewer = installed_plane.account_kubeconfig(NAMESPACE, "moorage-service")
    for name in ("reader", "stranger"):
        installed_plane.kubectl("create", "serviceaccount", name)
    reader, stranger = (installed_plane.kubectl("create", "token", name).strip() for name in ("reader", "stranger"))
    grouped = installed_plane.kubectl("create", "token", "moorage-adapter", "-n", NAMESPACE).strip()
    secrets.grant("system:serviceaccount:default:reader", "viewer", "--no-token")
    secrets.grant(f"group:system:serviceaccounts:{NAMESPACE}", "viewer")
    flags = *ANY_PORTS, *secrets.flags, "--token-review", f"--kubeconfig={reviewer}"
    with background(tmp_path / "log", "serve", "ledger", *flags, MOORAGE_DATABASE_URL=database_url) as ledger:
        ledger.ready()
        for token in (reader, grouped, secrets.admin):
            succeed("get", "usage", **secrets.env(ledger, token))
        assert 'stranger" has no role' in refusal("get", "usage", code=1, **secrets.env(ledger, stranger))
        assert "not known here" in refusal("get", "usage", code=1, **secrets.env(ledger, reader[:-9]))
    assert reader[-40:] not in ledger.log.read_text()


def asking(name, **labels):
    return labelled(job(name, 1, queue=None), {f"moorage.dev/{key}": value for key, value in labels.items()})


async def test_no_label_puts_work_into_a_queue_that_its_namespace_may_not_use(installed_plane, database_url):
    await asyncio.to_thread(with_one_queue, installed_plane)
    theirs = {"matchLabels": {"kubernetes.io/metadata.name": "theirs"}}
    async with scene_on(installed_plane, database_url) as scene:
        await scene.add_nodes("n1", "n2")
        await scene.apply(
            cluster_queue("theirs", namespaceSelector=theirs),
            kueue("LocalQueue", "bridge", {"clusterQueue": "theirs"}),
            native("Queue", "listed", namespaces=["theirs"], parent="ClusterQueue/gpus"),
            native("Queue", "below", parent="ClusterQueue/theirs"),
            native("Queue", "private", members=["ada"], parent="Cohort/any"),
            native("Route", "detour", rules=[{"queues": ["listed", "ClusterQueue/theirs"]}]),
        )
        tries = [asking(name, queue=name) for name in ("listed", "below", "private")]
        tries += [asking("routed", route="detour"), job("bridged", 1, queue="bridge"), pod("lone", queue="bridge")]
        await scene.apply(*tries, job("moved", 1))
        await scene.runs("moved")
        await scene.patch("job", "moved", {"metadata": {"labels": {QUEUE_NAME: "bridge"}}})
        for name in (*(each["metadata"]["name"] for each in tries), "moved"):
            await scene.waits(name, WaitCause.NOT_ALLOWED)
        assert await scene.bound() == []
        assert {each.queue for each in await scene.intervals()} == {"LocalQueue/default/team"}
