"""The settings for on-demand capacity and idle GPUs."""

import pytest

from moorage.model.config import AdmissionCheck, CheckRule, Provisioner, Terms
from tests.manifests.inputs import K, cluster_queue, kueue, native, read, refusal

CLASS = "queued-provisioning.gke.io"


def config(**spec):
    return kueue("ProvisioningRequestConfig", {"provisioningClassName": CLASS} | spec, name="flex")


def check(**parameters):
    reference = {"apiGroup": K[:-1], "kind": "ProvisioningRequestConfig", "name": "flex"} | parameters
    return kueue("AdmissionCheck", {"controllerName": f"{K}provisioning-request", "parameters": reference})


def annotated(manifest, key, value):
    manifest["metadata"]["annotations"] = {f"moorage.dev/{key}": value}
    return manifest


def test_a_provisioning_check_and_its_configuration_are_read_whole():
    spec = config(
        parameters={"maxRunDurationSeconds": "600"},
        managedResources=["nvidia.com/gpu"],
        retryStrategy={"backoffLimitCount": 0, "backoffBaseSeconds": 2, "backoffMaxSeconds": 5},
        podSetUpdates={"nodeSelector": [{"key": "order", "valueFromProvisioningClassDetail": "Name"}]},
    )
    bundle = read(spec, check())
    parameters = {"maxRunDurationSeconds": "600"}
    expected = Provisioner("flex", CLASS, parameters, ("nvidia.com/gpu",), 0, 2000, 5000, {"order": "Name"})
    assert bundle.config.provisioners == (expected,)
    assert bundle.config.admission_checks == (AdmissionCheck("team", "flex"),)
    assert bundle.warnings == ()


def test_both_ways_to_list_a_queues_checks_are_read():
    [older] = read(cluster_queue(version="v1beta1", admissionChecks=["a"])).config.queues
    strategy = {"admissionChecks": [{"name": "a"}, {"name": "b", "onFlavors": ["gpu"]}]}
    [newer] = read(cluster_queue(admissionChecksStrategy=strategy)).config.queues
    assert (older.checks, newer.checks) == ((CheckRule("a"),), (CheckRule("a"), CheckRule("b", ("gpu",))))


def test_an_annotation_marks_a_flavor_as_provisioned():
    [flavor] = read(annotated(kueue("ResourceFlavor", {}), "provisioning-class", CLASS)).config.flavors
    assert flavor.provisioning_class == CLASS


def test_idle_terms_come_from_a_spec_or_from_annotations():
    [own] = read(native("Queue", idleAfter="1h", idleGrace="0s", idleBelow="5%")).config.queues
    [kueues] = read(annotated(cluster_queue(), "idle-after", "1m")).config.queues
    assert own.terms == Terms(idle_after_ms=3_600_000, idle_grace_ms=0, idle_below=0.05)
    assert kueues.terms == Terms(idle_after_ms=60_000)


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (config(provisioningClassName=None), "spec.provisioningClassName"),
        (config(provisioningClassName="Not a class"), "spec.provisioningClassName"),
        (config(parameters={"a": "x" * 256}), "spec.parameters"),
        (config(retryStrategy={"backoffLimitCount": -1}), "spec.retryStrategy.backoffLimitCount"),
        (config(retry={}), "spec.retry"),
        (check(kind="ConfigMap"), "spec.parameters.kind"),
        (check(name=""), "spec.parameters.name"),
        (
            annotated(kueue("ResourceFlavor", {}), "provisioning-class", "a/b"),
            "metadata.annotations[moorage.dev/provisioning-class]",
        ),
        (native("Queue", idleBelow=5), "spec.idleBelow"),
        (native("Queue", idleBelow="101%"), "spec.idleBelow"),
    ],
)
def test_a_fault_is_shown_at_its_field(manifest, field):
    assert refusal(read, manifest).field == field
