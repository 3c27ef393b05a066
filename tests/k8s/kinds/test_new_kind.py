"""Kinds that arrive while Moorage runs, and the rights that each kind needs."""

import asyncio

import pytest
import yaml

from moorage.manifests.kinds.declaration import declaration_from
from moorage.manifests.parsing.fields import Field
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.declared import DeclaredIntegration
from moorage_k8s.kinds.reading import read_object
from tests.k8s import operators
from tests.k8s.kinds import labs
from tests.k8s.proxy import is_list, proxy_for
from tests.support.adapter_rights import ACCOUNT, DEPLOY, adapter_kubeconfig
from tests.support.claiming import control_plane_with
from tests.support.commands import succeed
from tests.support.k8s_objects import job
from tests.support.scene import Scene, prepare

BUILT_IN = sorted(INTEGRATIONS.keys() - {"RenderJob"})


@pytest.mark.parametrize("kind", BUILT_IN)
def test_deploy_grants_the_rights_of_each_built_in_kind(kind):
    documents = yaml.safe_load_all((DEPLOY / "rbac.yaml").read_text())
    (role,) = (each for each in documents if (each["kind"], each["metadata"]["name"]) == ("ClusterRole", ACCOUNT))
    rules = [each for each in role["rules"] if INTEGRATIONS[kind].resource.group in each["apiGroups"]]
    granted = {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}
    assert {(resource, verb) for resource, verbs in INTEGRATIONS[kind].rights().items() for verb in verbs} <= granted


@pytest.mark.slow
async def test_an_absent_kind_is_not_polled_and_later_ones_are_queued_with_no_restart(tmp_path, database_url):
    """By the webhook, which must learn of them too. The other tests of these kinds use the policies."""
    with control_plane_with("webhook", tmp_path / "cluster") as cluster:
        await asyncio.to_thread(prepare, cluster)
        async with (
            proxy_for(adapter_kubeconfig(cluster), tmp_path) as proxy,
            Scene(cluster, database_url, kubeconfig=proxy.kubeconfig) as scene,
        ):
            await scene.add_nodes(*(f"n{number}" for number in range(9)))
            await scene.apply(job("first", pods=1))
            await scene.runs("first")
            await asyncio.sleep(6)
            assert sum(is_list(each, "jaxjobs") and "labelSelector" not in each.query for each in proxy.requests) == 1

            await asyncio.to_thread(operators.define, cluster, "PyTorchJob", "RenderJob")
            await asyncio.to_thread(succeed, "install", "--declare", labs.OWN_KIND, "--kubeconfig", cluster.kubeconfig)
            for kind in ("PyTorchJob", "RenderJob"):
                item = labs.example(kind)
                await labs.once_claimed(scene, item)
                async with labs.controllers(cluster, kind):
                    assert (await scene.runs(item["metadata"]["name"])).attempt == 1
            assert await scene.charged() == 72


def test_a_rule_about_a_status_that_is_not_there_yet_is_false():
    [declaration] = labs.documents("integration")
    declaration["spec"]["succeeded"] = "object.status.phase == 'Done'"
    kind, item = DeclaredIntegration(declaration_from(Field(declaration))), labs.example("RenderJob")
    item["metadata"] |= {"uid": "u", "namespace": "default"}
    assert read_object(kind, item, None).outcome is None
    assert read_object(kind, item | {"status": {"phase": "Done"}}, None).outcome.succeeded
