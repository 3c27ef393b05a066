"""The chart's values and Secrets. tests/nodes/test_chart.py runs its pods."""

import base64

import pytest
import yaml

from moorage.rpc.certificates import Certificate
from tests.support.commands import succeed
from tests.support.helm import CHART, NAMESPACE, helm
from tests.support.k8s_objects import apply, get, job, patch, queues

pytestmark = pytest.mark.slow


def rendered(values, *flags):
    done = helm("template", "moorage", CHART, "--kube-version=1.34", *flags, values=values)
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in filter(None, yaml.safe_load_all(done.stdout))}


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"replicas": 0}, "replicas"),
        ({"image": {"tag": 20260101}}, "tag"),
        ({"replica": 3}, "replica"),
        ({"image": {"pullPolicy": "Sometimes"}}, "pullPolicy"),
        ({"database": {"url": "mysql://db/moorage"}}, "url"),
        ({"database": {"trial": {"size": "big"}}}, "size"),
        ({"database": {"url": "postgresql://db/moorage", "existingSecret": "db"}}, "database.existingSecret"),
        ({"monitoring": {"alerts": "yes"}}, "alerts"),
    ],
)
def test_a_wrong_value_fails_with_its_name(values, name):
    done = helm("template", "moorage", CHART, "--kube-version=1.34", values=values)
    assert (done.returncode, name in done.stderr) == (1, True)


def test_the_webhook_and_the_trial_database_are_there_only_where_they_are_needed():
    both = {("Deployment", "moorage-webhook"), ("StatefulSet", "moorage-postgres")}
    assert both <= rendered({}).keys()
    policies = "--api-versions=admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"
    assert both.isdisjoint(rendered({"database": {"existingSecret": "mine"}}, policies))


def test_monitoring_objects_come_on_request():
    added = rendered({"monitoring": dict.fromkeys(("podMonitor", "alerts", "dashboard"), True)}).keys() - rendered({})
    assert {kind for kind, _ in added} == {"PodMonitor", "PrometheusRule", "ConfigMap"}


def test_a_second_run_renews_a_certificate_that_is_due_and_keeps_every_other_secret(control_plane):
    def run():
        succeed("access", "secrets", "--kubeconfig", control_plane.kubeconfig, "--tls", "--admin", "--postgres")
        return {e["metadata"]["name"]: e["data"] for e in get(control_plane, "secrets", "-n", NAMESPACE)["items"]}

    control_plane.kubectl("create", "namespace", NAMESPACE)
    first = run()
    assert run() == first
    ending = base64.b64encode(Certificate("moorage", days=0).pem.encode()).decode()
    patch(control_plane, "secret", "moorage-tls", {"data": {"tls.crt": ending}}, "-n", NAMESPACE)
    renewed = run()
    assert [name for name in first if renewed[name] != first[name]] == ["moorage-tls"]
    assert renewed["moorage-tls"]["tls.crt"] != ending
    assert renewed["moorage-tls"]["ca.crt"] == first["moorage-tls"]["ca.crt"]


def test_the_hooks_rights_are_enough_even_where_the_default_namespace_is_closed(control_plane):
    cluster = control_plane
    apply(cluster, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
    apply(cluster, *(each for (_, name), each in rendered({}).items() if name == "moorage-installer"))
    hook = "--kubeconfig", cluster.account_kubeconfig(NAMESPACE, "moorage-installer")
    cluster.kubectl("create", "quota", "closed", "--hard=pods=0")
    assert "nothing was changed" in succeed("uninstall", "--if-installed", *hook)
    succeed("install", *hook)
    apply(cluster, *queues(), job("waits"))
    succeed("uninstall", "--if-installed", "--keep-suspended", *hook)
    assert not get(cluster, "validatingadmissionpolicies")["items"]
    succeed("uninstall", "--if-installed", *hook)
    assert get(cluster, "job", "waits")["spec"]["suspend"]


def test_a_release_in_shadow_mode_installs_nothing_and_can_undo_a_takeover():
    pods = {name for kind, name in rendered({"shadow": True}) if kind == "Pod"}
    assert pods == {"moorage-secrets", "moorage-uninstall"}


def test_its_pods_preempt_no_job():
    assert rendered({})["PriorityClass", "moorage"]["preemptionPolicy"] == "Never"
