"""Jobs, JobSets, bare pods and pod groups."""

import json

import pytest

from moorage.manifests.kubernetes_shapes import HARD
from moorage.model.fleet import (
    BLOCK,
    GPU,
    HOST,
    HOSTNAME,
    SUBBLOCK,
    Requirement,
    Selector,
    Slice,
    Toleration,
    TopologyRequest,
)
from tests.manifests.inputs import K, job, jobset, line_at, pod, pod_set, read, refusal, template, workload
from tests.support.builders import gpus_of

REQUIRED, PREFERRED = f"{K}podset-required-topology", f"{K}podset-preferred-topology"
SLICE, SIZE = f"{K}podset-slice-required-topology", f"{K}podset-slice-size"


def apart(labels, **fields):
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": HOSTNAME} | fields
    return {"podAntiAffinity": {HARD: [term]}}


def member(index, gpus=8, total=3, level=BLOCK, queue="team", **spec):
    labels = {f"{K}queue-name": queue, f"{K}pod-group-name": "group", f"{K}pod-group-pod-index": str(index)}
    annotations = {f"{K}pod-group-total-count": str(total)} | ({REQUIRED: level} if level else {})
    return pod(None, gpus, annotations, labels, meta={"generateName": "member-"}, **spec)


@pytest.mark.parametrize(("parallelism", "completions", "count"), [(3, 7, 3), (8, 2, 2), (5, None, 5), (None, 4, 1)])
def test_a_gang_is_the_pods_that_run_at_once(parallelism, completions, count):
    assert workload(job(parallelism, completions=completions)).pods == count


@pytest.mark.parametrize(
    ("on_job", "on_template", "queue"),
    [
        ({}, {}, ""),
        ({}, {f"{K}queue-name": "inner"}, "inner"),
        ({f"{K}queue-name": "outer"}, {f"{K}queue-name": "inner"}, "outer"),
        ({"moorage.dev/queue": "vision"}, {}, "Queue/vision"),
    ],
)
def test_the_queue_comes_from_the_job_or_its_template(on_job, on_template, queue):
    assert workload(job(pod=template(labels=on_template), meta={"labels": on_job})).queue == queue


def test_kueues_priority_class_comes_before_the_pods():
    urgent = template(priorityClassName="urgent")
    assert workload(job(pod=urgent)).priority_class == "PriorityClass/urgent"
    labelled = job(pod=urgent, meta={"labels": {f"{K}priority-class": "low"}})
    assert workload(labelled).priority_class == "WorkloadPriorityClass/low"


def test_a_job_is_held_by_its_annotation_and_not_by_being_suspended():
    assert not workload(job(suspend=True)).held
    assert workload(job(meta={"annotations": {"moorage.dev/hold": "true"}})).held
    assert not workload(job(meta={"annotations": {"moorage.dev/hold": "false"}})).held


def test_generate_name_makes_another_workload_each_time():
    manifest = job(meta={"name": None, "generateName": "run-"})
    one, other = (each.name for each in read(manifest, manifest).workloads)
    assert one != other
    assert one.startswith("run-")


@pytest.mark.parametrize(
    ("annotations", "request_"),
    [
        ({REQUIRED: BLOCK}, TopologyRequest(required=BLOCK)),
        ({PREFERRED: HOST, f"{K}podset-group-name": "g"}, TopologyRequest(preferred=HOST, group="g")),
        ({f"{K}podset-unconstrained-topology": "true"}, TopologyRequest()),
        ({SLICE: HOST, SIZE: "2"}, TopologyRequest(slices=(Slice(HOST, 2),))),
        (
            {f"{SLICE}-constraints": json.dumps([{"topology": SUBBLOCK, "size": 4}, {"topology": HOST, "size": 2}])},
            TopologyRequest(slices=(Slice(SUBBLOCK, 4), Slice(HOST, 2))),
        ),
    ],
)
def test_topology_annotations(annotations, request_):
    assert pod_set(annotations=annotations).topology == request_


@pytest.mark.parametrize(
    ("annotations", "at", "cause"),
    [
        ({REQUIRED: BLOCK, PREFERRED: HOST}, PREFERRED, "Keep one"),
        ({REQUIRED: ""}, REQUIRED, "empty"),
        ({f"{K}podset-require-topology": BLOCK}, f"{K}podset-require-topology", REQUIRED),
        ({SLICE: HOST}, SLICE, SIZE),
        ({SIZE: "2"}, SIZE, SLICE),
        ({SLICE: HOST, SIZE: "0"}, SIZE, "out of range"),
        ({SLICE: HOST, SIZE: "3"}, SIZE, "does not divide 4"),
        ({f"{SLICE}-constraints": "host=2"}, f"{SLICE}-constraints", "not JSON"),
        ({f"{SLICE}-constraints": '[{"sliceSize": 2}]'}, f"{SLICE}-constraints", "unknown field"),
        ({f"{K}podset-group-name": "g"}, f"{K}podset-group-name", "needs a level"),
    ],
)
def test_a_bad_annotation_is_refused_at_its_line(annotations, at, cause):
    error = refusal(pod_set, annotations=annotations)
    assert line_at(error).startswith(f"{at}:")
    assert cause in error.message


@pytest.mark.parametrize(
    ("manifest", "line"),
    [
        (job(0, completions=1), "parallelism: 0"),
        (job(2_000_000), "parallelism: 2000000"),
        (job("4", completions=4), "parallelism: '4'"),
        (job(paralelism=4), "paralelism: 4"),
        (job(pod=template(nodeselector={})), "nodeselector: {}"),
        (job(pod=template(-8)), f"{GPU}: -8"),
        (job(pod=template(containers=[])), "containers: []"),
        (job(pod=template(affinity={"nodeAffinity": {HARD: {"nodeSelectorTerms": [{}]}}})), f"{HARD}:"),
    ],
)
def test_a_bad_job_is_refused_at_its_line(manifest, line):
    assert line_at(refusal(read, manifest)) == line


def test_marks_with_no_effect_give_warnings():
    idle = {REQUIRED: BLOCK, f"{K}max-exec-time-seconds": "60", f"{K}not-yet-invented": ""}
    meta = {"annotations": idle | {"example.com/note": "x"}, "labels": {f"{K}pod-group-name": "g"}}
    warnings = read(job(pod=template(labels={PREFERRED: HOST}), meta=meta)).warnings
    assert {each.field for each in warnings} == {
        *(f"metadata.annotations[{key}]" for key in idle),
        f"metadata.labels[{K}pod-group-name]",
        f"spec.template.metadata.labels[{PREFERRED}]",
    }


def test_a_group_that_only_a_cluster_can_form_gives_a_warning():
    (warning,) = read(job(meta={"labels": {"moorage.dev/group": "rl"}})).warnings
    assert (warning.field, "only in a cluster" in warning.message) == ("metadata.labels[moorage.dev/group]", True)


def test_a_mark_on_any_member_of_a_group_is_reported_once():
    members = [member(index) for index in range(3)]
    for each in members[1:]:
        each["metadata"]["annotations"][f"{K}retriable-in-group"] = "false"
    assert [each.field for each in read(*members).warnings] == [f"metadata.annotations[{K}retriable-in-group]"]


def test_a_routed_job_carries_moorages_labels_and_its_time_limit():
    wanted = {"moorage.dev/spend": "high", "moorage.dev/preemptible": "false", "moorage.dev/project": "ocr"}
    inner = wanted | {"moorage.dev/spend": "low", "moorage.dev/managed": "true", "app": "ocr"}
    outer = {"moorage.dev/route": "gpu", "moorage.dev/spend": "high", f"{K}max-exec-time-seconds": "90"}
    bundle = read(job(pod=template(labels=inner), meta={"labels": outer}))
    [spec] = bundle.workloads
    assert (spec.route, spec.queue, spec.labels, spec.max_exec_ms) == ("gpu", "", wanted, 90_000)
    assert (spec.unsupported, bundle.warnings) == ((), ())


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("moorage.dev/spend", "High", 'Did you mean "high"?'),
        ("moorage.dev/spend", "", "empty"),
        ("moorage.dev/preemptible", "yes", "Use one of true, false"),
        ("moorage.dev/preemptible", True, "quotes"),
        ("moorage.dev/route", "gpu", f"cannot go with {K}queue-name"),
        (f"{K}max-exec-time-seconds", "0", "out of range"),
        (f"{K}max-exec-time-seconds", "1h", "not a whole number"),
    ],
)
def test_a_bad_label_is_refused_at_its_line(key, value, cause):
    error = refusal(read, job(meta={"labels": {f"{K}queue-name": "team", key: value}}))
    assert line_at(error).startswith(f"{key}:")
    assert cause in error.message


def test_selectors_affinity_and_tolerations_reach_the_pod_set():
    terms = [{}, {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}]
    affinity = {"nodeAffinity": {HARD: {"nodeSelectorTerms": terms}}}
    found = pod_set(nodeSelector={"pool": "a"}, affinity=affinity, tolerations=[{"operator": "Exists"}])
    assert found.node_selector == {"pool": "a"}
    assert found.node_affinity == (Selector((Requirement("metadata.name", "In", ("n1",)),)),)
    assert found.tolerations == (Toleration(operator="Exists"),)


@pytest.mark.parametrize("selected", [{"app": "train"}, {"job-name": "train"}])
def test_anti_affinity_to_its_own_pods_is_one_per_domain(selected):
    spec = workload(job(pod=template(labels={"app": "train"}, affinity=apart(selected))))
    assert (spec.pod_sets[0].one_per, spec.unsupported) == ((HOSTNAME,), ())


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"affinity": apart({"app": "other"})}, f"affinity.podAntiAffinity.{HARD}[0]"),
        ({"affinity": apart({"job-name": "train"}, namespaceSelector={})}, f"affinity.podAntiAffinity.{HARD}[0]"),
        ({"affinity": {"podAffinity": {HARD: [{"topologyKey": BLOCK}]}}}, f"affinity.podAffinity.{HARD}"),
        ({"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}, {}]}, "topologySpreadConstraints[1]"),
        ({"volumes": [{"emptyDir": {}}, {"persistentVolumeClaim": {}}]}, "volumes[1].persistentVolumeClaim"),
        ({"schedulingGates": [{"name": f"{K}admission"}, {"name": "example.com/wait"}]}, "schedulingGates[1]"),
        ({"resourceClaims": [{"name": "gpu"}]}, "resourceClaims"),
        ({"nodeName": "n1"}, "nodeName"),
        ({"schedulerName": "other"}, "schedulerName"),
    ],
)
def test_a_hard_constraint_that_placement_cannot_see_is_named(spec, field):
    assert workload(job(pod=template(**spec))).unsupported == (f"spec.template.spec.{field}",)


def test_a_jobset_has_a_pod_set_per_replicated_job_and_a_slice_per_replica():
    workers = template(annotations={SLICE: SUBBLOCK})
    spec = workload(jobset(leader=(1, 1, template(0)), idle=(0, 1, template()), workers=(3, 4, workers)))
    assert [(each.name, each.count) for each in spec.pod_sets] == [("leader", 1), ("workers", 12)]
    assert (spec.kind, gpus_of(spec), spec.pod_sets[1].topology.slices) == ("JobSet", 96, (Slice(SUBBLOCK, 4),))


def test_anti_affinity_across_pod_sets_is_not_taken_for_one_per_set():
    shy = template(affinity=apart({"jobset.sigs.k8s.io/jobset-name": "set"}))
    assert workload(jobset(workers=(2, 2, shy))).unsupported == ()
    [field] = workload(jobset(leader=(1, 1, template()), workers=(2, 2, shy))).unsupported
    assert field.startswith("spec.replicatedJobs[1].template.spec.template.spec.affinity")


def test_a_bare_pod_is_a_gang_of_one():
    spec = workload(pod("solo", 2, priority=7))
    assert (spec.name, spec.kind, spec.pods, gpus_of(spec), spec.priority) == ("solo", "Pod", 1, 2, 7)


def test_alike_members_of_a_pod_group_are_one_pod_set():
    spec = workload(member(2), member(0), member(1))
    assert (spec.name, spec.queue, spec.kind) == ("group", "team", "PodGroup")
    assert [(each.count, each.topology) for each in spec.pod_sets] == [(3, TopologyRequest(required=BLOCK))]


@pytest.mark.parametrize(
    ("leader", "sets"), [(0, [("from-0", 1, 0), ("from-1", 2, 8)]), (2, [("from-0", 2, 8), ("from-2", 1, 0)])]
)
def test_a_leader_and_its_workers_share_a_domain_in_index_order(leader, sets):
    spec = workload(*(member(index, 0 if index == leader else 8) for index in (1, 2, 0)))
    assert [(each.name, each.count, each.requests.get(GPU, 0)) for each in spec.pod_sets] == sets
    assert spec.pod_sets[0].topology.group == spec.pod_sets[1].topology.group != ""


def test_members_that_name_other_levels_do_not_share_a_domain():
    spec = workload(member(0, level=None), member(1, level=HOST), member(2))
    assert [each.topology.group for each in spec.pod_sets] == ["", "", ""]


def test_any_members_unsupported_constraint_holds_the_group():
    assert workload(member(0), member(1), member(2, resourceClaims=[{}])).unsupported == ("spec.resourceClaims",)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (member(2, total=4), "is 4, but the files hold 3"),
        (member(1), "another pod of the group has the index 1"),
        (member(3), "too high"),
        (member(2, queue="other"), "another queue"),
    ],
)
def test_a_group_whose_members_disagree_is_refused(last, cause):
    assert cause in refusal(read, member(0), member(1), last).message
