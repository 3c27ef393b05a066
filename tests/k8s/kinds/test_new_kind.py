"""A kind that only this file defines gets all that the adapter derives from an integration."""

import json
from contextlib import suppress

import msgspec
import pytest
import yaml

from moorage.model.errors import MoorageError
from moorage_k8s.cache.pods import read_pod
from moorage_k8s.client.api import Resource
from moorage_k8s.install.install import install
from moorage_k8s.install.policies import policies
from moorage_k8s.kinds import INTEGRATIONS, pod_json
from moorage_k8s.kinds.integration import SuspendableIntegration
from moorage_k8s.kinds.reading import read_object
from moorage_k8s.kueue import admissions, survey, workloads
from tests.support.adapter_rights import ACCOUNT, DEPLOY
from tests.support.k8s_objects import GPU, get
from tests.support.waiting import eventually


class RenderJobIntegration(SuspendableIntegration):
    resource = Resource("example.com", ("v1",), "renderjobs", "RenderJob", optional=True)
    pod_owner = "RenderJob"
    suspend_path = ("spec", "runPolicy", "paused")
    template_path = ("spec", "worker")
    size_path = ("spec", "workers")
    endings = (("Rendered", True), ("Abandoned", False))


@pytest.fixture
def integration(monkeypatch):
    monkeypatch.setitem(INTEGRATIONS, "RenderJob", RenderJobIntegration())
    return INTEGRATIONS["RenderJob"]


def render_job(**spec):
    container = {"name": "main", "image": "render", "resources": {"limits": {GPU: "2"}}}
    meta = {"name": "film", "namespace": "default", "labels": {"kueue.x-k8s.io/queue-name": "main"}}
    spec = {"workers": 3, "worker": {"spec": {"containers": [container]}}} | spec
    return {"apiVersion": "example.com/v1", "kind": "RenderJob", "metadata": meta, "spec": spec}


def stored(item, *conditions):
    status = {"conditions": [{"type": each, "status": "True"} for each in conditions]}
    return item | {"metadata": item["metadata"] | {"uid": "u"}, "status": status}


def test_it_is_read_by_its_own_paths_and_conditions(integration):
    item = stored(render_job(runPolicy={"paused": True}), "Suspended")
    waiting = read_object(integration, item, None)
    assert integration.is_queued(item)
    assert (waiting.spec.kind, [(each.count, each.requests[GPU]) for each in waiting.spec.pod_sets]) == (
        "RenderJob",
        [(3, 2)],
    )
    assert (waiting.suspend_state.suspended, waiting.suspend_state.suspend_observed, waiting.outcome) == (
        True,
        True,
        None,
    )

    ended = read_object(integration, stored(integration.with_suspend(item, False), "Abandoned"), waiting)
    assert (ended.suspend_state.suspended, ended.outcome.succeeded, ended.digest) == (False, False, waiting.digest)


def test_its_pods_are_found_under_it_and_stopped_by_suspending_it(integration):
    owner = {"apiVersion": "example.com/v1", "kind": "RenderJob", "name": "film", "uid": "u", "controller": True}
    pod = read_pod(pod_json.decode(msgspec.json.encode({"metadata": {"uid": "p", "ownerReferences": [owner]}})))
    assert (pod.controller_key, pod.by_parent) == ("u", True)


def test_the_takeover_knows_it(integration):
    item = stored(render_job(runPolicy={"paused": True}))
    assert "RenderJob" in workloads.understood_kinds()
    assert survey.is_suspended(item)
    assert [(each["name"], each["count"]) for each in admissions.pod_sets_of(item)] == [("main", 3)]


def test_it_gets_its_own_policies_and_joins_the_shared_ones(integration):
    made = [item for each in policies("kueue.x-k8s.io/v1beta2") for item in each.manifests("v1")]
    naming_it = {each["metadata"]["name"] for each in made if '"renderjobs"' in json.dumps(each)}
    names = ("renderjobs", "renderjob-updates", "default-queue-renderjobs", "held-label", "other-kinds")
    assert naming_it == {f"{name}.moorage.dev" for name in names}


@pytest.mark.slow
async def test_a_real_api_server_keeps_it_suspended(integration, control_plane):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "example.com",
        "scope": "Namespaced",
        "names": {"plural": "renderjobs", "kind": "RenderJob"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    control_plane.kubectl(
        "create", "-f", "-", stdin=json.dumps(definition | {"metadata": {"name": "renderjobs.example.com"}})
    )
    control_plane.kubectl("wait", "--for=condition=Established", "crd/renderjobs.example.com")
    await install(control_plane.kubeconfig)

    def create():
        # The API server can apply a policy to a new kind only once it has published that kind's schema.
        with suppress(MoorageError):
            return control_plane.kubectl("create", "-f", "-", stdin=json.dumps(render_job()))

    eventually(create)
    created = get(control_plane, "renderjob", "film")["spec"]
    assert created["runPolicy"] == {"paused": True}
    assert "moorage.dev/managed" in created["worker"]["metadata"]["labels"]

    control_plane.kubectl("patch", "renderjob", "film", "--type=merge", "-p", '{"spec": {"runPolicy": null}}')
    assert get(control_plane, "renderjob", "film")["spec"]["runPolicy"] == {"paused": True}


def missing_rights(integration):
    documents = yaml.safe_load_all((DEPLOY / "rbac.yaml").read_text())
    (role,) = (each for each in documents if (each["kind"], each["metadata"]["name"]) == ("ClusterRole", ACCOUNT))
    rules = [each for each in role["rules"] if integration.resource.group in each["apiGroups"]]
    granted = {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}
    return {(resource, verb) for resource, verbs in integration.rights().items() for verb in verbs} - granted


@pytest.mark.parametrize("kind", INTEGRATIONS)
def test_deploy_grants_the_rights_of_each_kind(kind):
    assert missing_rights(INTEGRATIONS[kind]) == set()


def test_the_rights_that_a_new_kind_lacks_are_named(integration):
    assert missing_rights(integration) == {("renderjobs", verb) for verb in ("list", "watch", "patch")}
