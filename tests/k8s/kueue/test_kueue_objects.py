"""What shadow mode reads from Kueue's objects, and what a takeover and its undoing write."""

import pytest

from moorage.manifests.configuration.config import read_config
from moorage.model.admission import ObservationKind as Seen
from moorage.model.config import Settings, ShareRule, UsageSettings
from moorage.model.value import replace
from moorage_k8s.cache.stores import past_usage
from moorage_k8s.core.model.objects import Phase, Pod
from moorage_k8s.kueue import admissions, conversion, edits
from moorage_k8s.kueue.settings import settings_object
from moorage_k8s.shadow.records import read_record
from moorage_k8s.shadow.runs import AttemptTracker
from tests.support.builders import gpus_of
from tests.support.k8s_objects import GPU, cluster_queue, job, jobset, kueue, pod, queues
from tests.support.scene import HOSTNAME, urgent


def workload(count=2, kind="Job", admitted_at="2026-01-01T00:00:00Z", **status):
    made = kueue("Workload", "w", {"queueName": "team"}, "v1beta2")
    made["spec"]["podSets"] = [{"name": "main", "count": count, "template": job()["spec"]["template"]}]
    owner = {"kind": kind, "name": "train", "uid": "j"}
    made["metadata"] |= {"namespace": "default", "uid": "w", "ownerReferences": [owner]}
    made["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    reserved = {"type": "QuotaReserved", "status": "True", "lastTransitionTime": admitted_at}
    admission = {"podSetAssignments": [{"name": "main", "flavors": {GPU: "gpu"}}]}
    return read_record(
        made | {"status": ({"admission": admission, "conditions": [reserved]} if admitted_at else {}) | status}
    )


def on(*nodes):
    return [Pod(name, node=name, phase=Phase.RUNNING) for name in nodes]


def observations(run, record, pods, now_ms=0):
    told = [*run.endings(record, pods), *run.progress(record, pods, now_ms, at_once=False)]
    return [(each.kind, each.attempt, *(each.found[0].nodes if each.found else each.ranks)) for each in told]


def test_a_gang_holds_quota_after_a_moment_and_nodes_once_it_is_whole():
    record = workload()
    run = AttemptTracker(None, record)
    assert (observations(run, record, on("a")), run.requeue_at_ms) == ([], 3_000)
    assert observations(run, record, on("a"), 3_000) == [(Seen.FOUND, 1, "", "")]
    assert observations(run, record, on("a", "b"), 4_000) == [(Seen.FOUND, 1, "a", "b"), (Seen.STARTED, 1)]
    assert observations(run, record, on("b", "c"), 5_000) == [(Seen.FOUND, 1, "c", "b")]


def test_a_gang_that_never_becomes_whole_is_reported_in_part():
    record = workload()
    run = AttemptTracker(None, record)
    observations(run, record, on("a"))
    assert observations(run, record, on("a"), 30_000) == [(Seen.FOUND, 1, "a", "")]


def test_only_pods_that_kueue_counts_as_done_give_their_ranks_back():
    run = AttemptTracker(None, workload())
    observations(run, workload(), on("a", "b"))
    assert observations(run, workload(), on("b")) == []
    assert observations(run, workload(reclaimablePods=[{"name": "main", "count": 1}]), on("b")) == [
        (Seen.RANKS_FINISHED, 1, 0)
    ]


def test_a_run_is_charged_until_its_pods_are_gone_or_it_is_admitted_again():
    run = AttemptTracker(None, workload(1))
    observations(run, workload(1), on("a"))
    assert observations(run, workload(1, admitted_at=""), on("a")) == []
    again = workload(1, admitted_at="2026-01-02T00:00:00Z")
    assert observations(run, again, on("b")) == [(Seen.STOPPED, 1), (Seen.FOUND, 2, "b"), (Seen.STARTED, 2)]
    assert observations(run, replace(again, deleted=True), []) == [(Seen.DELETED, 0)]


def test_a_kind_that_moorage_does_not_run_is_followed_and_named():
    record = workload(kind="Sweep")
    assert (gpus_of(record.spec), record.ignored) == (16, ("Moorage does not take over work of the kind Sweep.",))


def test_settings_are_written_as_they_are_read():
    usage = UsageSettings(604_800_000, 1_500, {"cpu": 0.5, "memory": 1e-06})
    settings = Settings(
        "default", True, (ShareRule.FINAL,), usage, 0, 90_000, 1_000, 60_000, 3, True, keep_finished_ms=0
    )
    assert read_config(settings_object(settings)) == (settings, ())


@pytest.mark.parametrize(("amount", "read"), [("5754046591n", {"cpu": 5754.046591}), ("0", None), ("much", None)])
def test_past_usage_is_in_the_units_of_a_request(amount, read):
    kept = {"consumedResources": {"cpu": amount}, "lastUpdate": "2026-01-01T00:00:00Z"}
    past = past_usage("q", {"status": {"fairSharing": {"admissionFairSharingStatus": kept}}})
    assert (past and past.average) == read


def test_a_queue_that_was_written_in_the_older_version_is_respelled_to_mean_the_same():
    older = cluster_queue(cohort="all", admissionChecks=["x"], flavorFungibility={"whenCanPreempt": "Preempt"})
    meaning, newer = read_config(older)[0], older | {"apiVersion": "kueue.x-k8s.io/v1beta2"}
    conversion.respell(newer)
    assert newer["spec"].keys().isdisjoint(("cohort", "admissionChecks"))
    assert (read_config(newer)[0], newer["spec"]["flavorFungibility"]) == (meaning, {"whenCanPreempt": "MayStopSearch"})


@pytest.mark.parametrize(
    ("version", "priority", "domains"),
    [("v1beta1", "priorityClassName", "domains"), ("v1beta2", "priorityClassRef", "slices")],
)
def test_running_work_is_admitted_in_the_flavor_and_on_the_nodes_that_it_has(version, priority, domains):
    first, queue, local = queues()
    second = kueue("ResourceFlavor", "second", {"nodeLabels": {"pool": "2"}, "topologyName": "t"})
    flavors = queue["spec"]["resourceGroups"][0]["flavors"]
    flavors.append(flavors[0] | {"name": "second"})
    high = {key: value for key, value in kueue("WorkloadPriorityClass", "high", {}).items() if key != "spec"}
    config = [
        first,
        second,
        queue,
        local,
        high | {"value": 9},
        kueue("Topology", "t", {"levels": [{"nodeLabel": HOSTNAME}]}),
    ]
    kueue_config = admissions.KueueConfig(
        version, [read_config(each)[0] for each in config], {"n1": {"pool": "2", HOSTNAME: "n1"}}
    )
    owner = urgent(jobset(replicated={"workers": (2, job(pods=1, gpus=4)), "later": (1, job(pods=1, gpus=1))}))
    owner["metadata"]["uid"] = "12345678"
    worker = pod(gpus=4, nodeName="n1")
    worker["metadata"]["labels"] = {"jobset.sigs.k8s.io/replicatedjob-name": "workers"}
    worker["metadata"]["annotations"]["kueue.x-k8s.io/podset-required-topology"] = HOSTNAME
    made = kueue_config.workload_for(owner)
    kueue_config.admit(kueue_config.cluster_queue("default", "team"), [2, 1], [worker, worker], "now", made)
    workers, later = made["status"]["admission"]["podSetAssignments"]
    assert (workers["flavors"], workers["resourceUsage"], later["count"]) == ({GPU: "second"}, {GPU: "8"}, 1)
    assert domains in workers["topologyAssignment"]
    assert (made["spec"]["priority"], priority in made["spec"]) == (9, True)


def edited(change):
    owner = job(pods=8)
    owner["metadata"] |= {"uid": "12345678", "annotations": {"kueue.x-k8s.io/job-min-parallelism": "2"}}
    change(owner["metadata"], owner["spec"], owner["spec"]["template"]["spec"]["containers"][0])
    return admissions.KueueConfig("v1beta2", [], {}).workload_for(owner)


@pytest.mark.parametrize(
    ("change", "matches"),
    [
        (lambda meta, spec, container: spec.update(parallelism=4), True),
        (lambda meta, spec, container: spec.update(parallelism=9, completions=9), False),
        (lambda meta, spec, container: meta.update(annotations={}), False),
        (lambda meta, spec, container: meta["labels"].update({"kueue.x-k8s.io/max-exec-time-seconds": "9"}), False),
        (lambda meta, spec, container: meta["labels"].update({"kueue.x-k8s.io/queue-name": "other"}), False),
        (lambda meta, spec, container: container.update(image="newer"), False),
    ],
)
def test_a_workload_is_kept_only_if_kueue_would_match_it_with_its_job(change, matches):
    assert admissions.stands_for(edited(lambda *_: None), edited(change)) == matches


def test_a_variable_that_is_set_twice_is_written_once():
    env = [{"name": "A", "value": "1"}, {"name": "B"}, {"name": "A", "value": "2"}]
    made = edited(lambda meta, spec, container: container.update(env=env))
    assert made["spec"]["podSets"][0]["template"]["spec"]["containers"][0]["env"] == [env[2], env[1]]


def test_a_job_that_has_just_finished_keeps_its_start_time():
    status = {"startTime": "then", "conditions": [{"type": "Complete", "status": "True"}]}
    edits.forget_start(finished := job(suspend=True) | {"status": status})
    assert "startTime" in finished["status"]
