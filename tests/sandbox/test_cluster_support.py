"""The shortcuts that other tests take to a cluster give what the long way does."""

import json

import pytest

from moorage.model.errors import MoorageError
from moorage_sandbox.nodes import gke_nodes
from tests.support import api_calls, order
from tests.support.commands import ROOT
from tests.support.k8s_objects import apply, create, deployment, get, job, patch, pod, queues
from tests.support.scene import with_one_queue
from tests.support.shared_plane import every_object, with_moorage_installed

pytestmark = pytest.mark.slow


def test_every_file_in_the_order_exists():
    assert [each for each in order.GROUP_OF if not (ROOT / each).exists()] == []


def test_a_direct_call_stores_and_shows_what_kubectl_does(shared_plane):
    def stored(kind, name):
        item = json.loads(cluster.kubectl("get", kind, name, "-o=json", "--show-managed-fields"))
        cluster.kubectl("delete", kind, name)
        meta = item["metadata"]
        writers = {each["manager"]: each["fieldsV1"] for each in meta["managedFields"] if "subresource" not in each}
        return json.dumps([item["spec"], meta.get("labels"), meta.get("annotations"), writers]).replace(meta["uid"], "")

    change = {"metadata": {"labels": {"edited": "yes"}}}
    with shared_plane.lent(with_moorage_installed) as cluster:
        for item in (job(suspend=True), pod(), *queues()[1:]):
            named, text = (item["kind"], item["metadata"]["name"]), json.dumps(item)
            printed = cluster.kubectl("apply", "-f", "-", stdin=text)
            cluster.kubectl("patch", *named, "--type=merge", "-p", json.dumps(change))
            by_kubectl = stored(*named)
            assert api_calls.apply_new(cluster, item) == printed
            api_calls.patch(cluster, *named, change)
            assert stored(*named) == by_kubectl

        apply(cluster, pod(), *queues())
        listed = json.loads(cluster.kubectl("get", "pods,clusterqueues", "-A", "-o=json"))
        assert api_calls.get(cluster, "pods,clusterqueues", "-A")["items"] == listed["items"]
        with pytest.raises(MoorageError, match=r'Forbidden.*User "ana"'):
            create(cluster, job(), "--as=ana")
        with pytest.raises(MoorageError, match="unknown field"):
            apply(cluster, job(paralelism=1))


def test_the_next_file_finds_nothing_of_the_last_on_a_shared_plane(shared_plane):
    with shared_plane.lent(with_moorage_installed) as first:
        before = every_object(first)
        with_one_queue(first).add_nodes(gke_nodes(1, 1, 1))
        apply(first, job(queue=None, gpus=0), deployment())
        patch(first, "localqueue", "team", {"metadata": {"finalizers": ["example.com/kept"]}})
    with shared_plane.lent(with_moorage_installed) as second:
        assert (second, every_object(second)) == (first, before)
        assert get(second, "nodes,pods,jobs,localqueues")["items"] == []
        second.kubectl("delete", "crd", "routes.moorage.dev")
    with shared_plane.lent(with_moorage_installed) as third:
        assert third is not second
        assert every_object(third).keys() == before.keys()
