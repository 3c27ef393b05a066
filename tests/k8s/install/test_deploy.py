"""deploy/, built by kustomize and applied to a real API server. No container runs."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import typer.main
import yaml

from moorage_cli.main import app_with
from moorage_cli.servers.security import peer_address
from moorage_sandbox.programs import program
from tests.support.adapter_rights import ACCOUNT, DEPLOY, NAMESPACE
from tests.support.commands import eventually
from tests.support.k8s_objects import get

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(control_plane):
    built = subprocess.run([program("kustomize"), "build", DEPLOY], capture_output=True, text=True, check=True)
    control_plane.kubectl("apply", "--warnings-as-errors", "-f", "-", stdin=built.stdout)
    return control_plane


def items(cluster, kind):
    return {each["metadata"]["name"]: each for each in get(cluster, kind, "-n", NAMESPACE)["items"]}


def test_every_pod_meets_the_restricted_security_level(cluster):
    assert (
        get(cluster, "namespace", NAMESPACE)["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "restricted"
    )
    wanted = ["adapter"] * 2 + ["admission"] * 2 + ["console"] * 2 + ["ledger"] * 2 + ["placement"] * 2
    eventually(lambda: sorted(name.split("-")[1] for name in items(cluster, "pods")) == wanted)


def test_the_command_takes_each_containers_arguments_and_they_match_its_service_and_probes(cluster):
    serve = typer.main.get_command(app_with(["serve"])).commands["serve"]
    services = {
        name: {p["name"]: p["port"] for p in each["spec"]["ports"]} for name, each in items(cluster, "services").items()
    }
    for name, deployment in items(cluster, "deployments").items():
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        _, command, *flags = container["args"]
        flags += ["--database=postgresql:///moorage"] * (command == "ledger")
        given = serve.commands[command].make_context(command, flags).params
        pod = deployment["spec"]["template"]["spec"]
        secrets = {each["name"] for each in pod["volumes"] if "secret" in each}
        mounts = {each["mountPath"] for each in container["volumeMounts"] if each["name"] in secrets}
        assert {str(given["tls"]), str(Path(given["access"]).parent)} == mounts
        assert not given["insecure"]
        assert may(cluster, "create", "authentication.k8s.io", "tokenreviews", pod["serviceAccountName"])
        assert given["http"] == f"0.0.0.0:{container['ports'][0]['containerPort']}"
        if command == "console":
            assert given["http"] == f"0.0.0.0:{services[name]['http']}"
        elif name in services:
            listeners = [given["listen"], peer_address(given["listen"])]
            assert listeners == [f"0.0.0.0:{services[name][port]}" for port in ("grpc", "peers")]
        for peer in given.keys() & {"admission", "placement", "ledger"}:
            assert (
                given[peer]
                == f"moorage-{peer}:{services[f'moorage-{peer}']['grpc' if command == 'console' else 'peers']}"
            )
        probes = [container[probe]["httpGet"] for probe in ("livenessProbe", "readinessProbe")]
        assert {(each["port"], each["scheme"]) for each in probes} == {("http", "HTTPS")}


def test_it_holds_no_secret(cluster):
    assert items(cluster, "secrets") == {}


def may(cluster, verb, group, resource, account=ACCOUNT, **more):
    asked = {"verb": verb, "group": group, "resource": resource, "namespace": NAMESPACE} | more
    spec = {"user": f"system:serviceaccount:{NAMESPACE}:{account}", "resourceAttributes": asked}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec}
    answer = cluster.kubectl("create", "--validate=false", "-o=yaml", "-f", "-", stdin=yaml.safe_dump(review))
    return yaml.safe_load(answer)["status"]["allowed"]


def test_the_adapter_binds_and_holds_its_lease_and_cannot_make_work_or_delete_jobs_or_read_secrets(cluster):
    leases = ("coordination.k8s.io", "leases")
    assert may(cluster, "create", "", "pods", subresource="binding", namespace="default")
    assert may(cluster, "update", *leases, name="moorage-adapter")
    assert not may(cluster, "update", *leases, name="other")
    assert not may(cluster, "update", *leases, name="moorage-adapter", namespace="default")
    for denied in (
        ("delete", "batch", "jobs"),
        ("create", "", "pods"),
        ("create", "batch", "jobs"),
        ("list", "", "secrets"),
        ("delete", "", "nodes"),
        ("patch", "kueue.x-k8s.io", "clusterqueues"),
    ):
        assert not may(cluster, *denied)


def test_the_shadow_component_leaves_one_adapter_that_can_only_read(tmp_path):
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    (tmp_path / "overlay").mkdir()
    (tmp_path / "overlay" / "kustomization.yaml").write_text("resources: [../deploy]\ncomponents: [../deploy/shadow]")
    built = subprocess.run([program("kustomize"), "build", tmp_path / "overlay"], capture_output=True, check=True)
    own = {each["kind"]: each for each in yaml.safe_load_all(built.stdout) if each["metadata"]["name"] == ACCOUNT}
    rules = own["ClusterRole"]["rules"] + own["Role"]["rules"]
    assert {verb for rule in rules for verb in rule["verbs"]} == {"get", "list", "watch"}
    spec = own["Deployment"]["spec"]
    assert (spec["replicas"], spec["template"]["spec"]["containers"][0]["args"][-1]) == (1, "--shadow")


def test_its_files_are_those_that_the_chart_gives():
    for name, text in runpy.run_path(DEPLOY / "render.py")["rendered"]().items():
        assert (DEPLOY / name).read_text() == text, "run: make deploy"
