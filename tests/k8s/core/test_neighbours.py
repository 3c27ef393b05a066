"""What admission is told of anti-affinity, volumes and PodGroups, and what is checked before a bind."""

import msgspec
import pytest

from moorage.manifests import keys
from moorage.model.admission import ObservationKind
from moorage.model.fleet import HOSTNAME, ZONE
from moorage.model.matching import affinity_allows, ports_clash
from moorage.model.validation import check_node, check_workload
from moorage.model.workload import Assignment, Workload, WorkloadStatus
from moorage.model.workload import WorkloadState as State
from moorage_k8s.cache import related
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.cache.stores import ConfigStore, JobObjectStore, NodeStore, PodStore
from moorage_k8s.client.events import Events
from moorage_k8s.core import label_names
from moorage_k8s.core.model.unmanaged import with_unmanaged
from moorage_k8s.core.reconcile.conflicts import conflict
from moorage_k8s.core.reconcile.inputs import ReconcileInput
from moorage_k8s.core.reconcile.steps import reconcile
from moorage_k8s.core.workloads import constraints
from moorage_k8s.core.workloads.owner_index import OwnerIndex
from moorage_k8s.core.workloads.specs import spec_to_send
from moorage_k8s.kinds import INTEGRATIONS
from tests.support.k8s_objects import job, jobset, labelled, pod
from tests.support.scene import member, named, node, with_pod_spec

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
STORAGE = "storage.k8s.io/v1"
NOISY = {"app": "noisy"}


class Copy:
    """The adapter's copy of a cluster, with nodes n1 and n2 in zone a and n3 in zone b."""

    def __init__(self, *items):
        cluster = self.cluster = Cluster(Events(None))
        self.related, self.workloads = cluster.related, {}
        self._owner_index = OwnerIndex(cluster.objects, cluster.related, self.workloads, lambda: "gang")
        self._stores = {
            each.kind: store for each, store in related.stores(cluster).items() if "x-k8s" not in each.group
        }
        self._stores |= {name: JobObjectStore(cluster, kind) for name, kind in INTEGRATIONS.items()}
        self._stores |= {"Node": NodeStore(cluster), "Namespace": ConfigStore(cluster)}
        self.put(*items, *(node(f"n{n}", labels={ZONE: zone}, taints=[]) for n, zone in enumerate("aab", 1)))

    def put(self, *items):
        for item in items:
            item["metadata"]["uid"] = item["metadata"]["name"]
            if item["kind"] == "Pod":
                item["spec"].setdefault("schedulerName", "moorage")
                PodStore(self.cluster).take(msgspec.json.encode(item), "v1")
            else:
                self._stores[item["kind"]].put({"apiVersion": "v1"} | item)

    def reconcile_input(self, key):
        uid = self._owner_index.resolve(key)
        owner = self._owner_index.owner(uid)
        pods = self.cluster.pods.of(self._owner_index.controller_keys(uid, owner))
        inputs = ReconcileInput(self.workloads.get(uid), owner, pods, self.cluster.nodes, self.related)
        self.related.neighbours.declare(uid, constraints.terms_of(inputs))
        return inputs

    def spec(self, key, spec_mismatch=False):
        spec = spec_to_send(self.reconcile_input(key), spec_mismatch)
        check_workload(spec)
        return spec

    def admit(self, key, *nodes):
        status = WorkloadStatus(State.ADMITTED, attempt=1, assignments=(Assignment(nodes),))
        self.workloads[key] = Workload(self.spec(key), status)

    def open_to(self, key):
        """The nodes that admission would allow, going by tokens and node affinity."""
        (pod_set,), found = self.spec(key).pod_sets, []
        for name, plain in self.cluster.nodes.items():
            seen = constraints.with_neighbours(with_unmanaged(plain, self.cluster.pods.on(name), {}), self.related, {})
            check_node(seen)
            clash = any(ports_clash(one, other) for one in pod_set.host_ports for other in seen.unmanaged_ports)
            found += [name] if affinity_allows(pod_set.node_affinity, seen) and not clash else []
        return found

    def binds_to(self, uid):
        waiting = self.cluster.pods.by_uid[uid]
        self.reconcile_input(uid)
        return [name for name, each in self.cluster.nodes.items() if not conflict(self.related, waiting, each)]


def repels(labels=NOISY, key=HOSTNAME, **term):
    return {"podAntiAffinity": {REQUIRED: [{"topologyKey": key, "labelSelector": {"matchLabels": labels}} | term]}}


def on_n1(name="other", namespace="default", labels=None, **spec):
    made = pod(name, 0, queue=None, nodeName="n1", schedulerName="default-scheduler", **spec)
    made["metadata"] |= {"namespace": namespace, "labels": labels or {}}
    return made


def queued_job(name="train", pods=1, labels=None, **spec):
    made = with_pod_spec(job(name, pods, 1), schedulerName="moorage", **spec)
    made["spec"]["template"]["metadata"]["labels"] = labels or {}
    made["metadata"]["annotations"] = {label_names.ATTEMPT: "1"}
    return made


def pod_of_job(name, labels=None, **spec):
    made = pod(name, 1, queue=None, **spec)
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "uid": "train", "controller": True}
    made["metadata"] |= {"ownerReferences": [owner], "labels": labels or {}}
    made["metadata"]["annotations"][keys.COMPLETION_INDEX] = name[-1]
    return made


def namespace(name, **labels):
    return {"kind": "Namespace", "metadata": {"name": name, "labels": labels}}


@pytest.mark.parametrize(
    ("where", "term", "nodes"),
    [
        ("default", {}, ["n2", "n3"]),
        ("default", {"key": ZONE}, ["n3"]),
        ("default", {"key": "no-node-has-this"}, ["n1", "n2", "n3"]),
        ("default", {"labels": {"app": "other"}}, ["n1", "n2", "n3"]),
        ("default", {"labels": {}}, ["n2", "n3"]),
        ("default", {"labelSelector": None}, ["n1", "n2", "n3"]),
        ("default", {"namespaces": ["ops"]}, ["n1", "n2", "n3"]),
        ("ops", {}, ["n1", "n2", "n3"]),
        ("ops", {"namespaces": ["default"]}, ["n2", "n3"]),
        ("ops", {"namespaceSelector": {}}, ["n2", "n3"]),
        ("ops", {"namespaceSelector": {"matchLabels": {"tier": "batch"}}}, ["n2", "n3"]),
        ("ops", {"namespaceSelector": {"matchLabels": {"tier": "web"}}}, ["n1", "n2", "n3"]),
    ],
)
def test_a_running_pods_term_closes_its_domain_to_the_pods_that_it_selects(where, term, nodes):
    shy = on_n1(namespace=where, affinity=repels(**term))
    copy = Copy(shy, namespace("default", tier="batch"), labelled(pod("p"), NOISY), queued_job(labels=NOISY))
    assert copy.open_to("p") == copy.binds_to("p") == copy.open_to("train") == nodes


def test_a_pods_own_term_keeps_it_from_pods_that_have_none():
    copy = Copy(on_n1(labels=NOISY), pod("p", affinity=repels(key=ZONE)), labelled(pod("q", affinity=repels()), NOISY))
    assert (copy.spec("p").unsupported, copy.open_to("p"), copy.binds_to("p")) == ((), ["n3"], ["n3"])
    assert copy.open_to("q") == copy.binds_to("q") == ["n2", "n3"]


def test_the_closed_nodes_follow_the_labels_of_pods_nodes_and_namespaces():
    by_tier = repels(key=ZONE, namespaceSelector={"matchLabels": {"tier": "batch"}})
    copy = Copy(on_n1(labels=NOISY), pod("p", affinity=by_tier))
    assert copy.open_to("p") == ["n1", "n2", "n3"]
    copy.put(namespace("default", tier="batch"))
    assert copy.related.neighbours.take_changed_nodes() == {"n1", "n2"}
    assert copy.open_to("p") == ["n3"]
    copy.put(node("n1", labels={ZONE: "b"}))
    assert copy.open_to("p") == ["n2"]
    copy.put(on_n1())
    assert copy.open_to("p") == ["n1", "n2", "n3"]


def test_a_pod_counts_while_it_terminates_and_its_term_goes_with_it():
    shy = on_n1(affinity=repels())
    shy["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    copy = Copy(shy, labelled(pod("p"), NOISY))
    assert copy.binds_to("p") == ["n2", "n3"]
    copy.put(shy | {"status": {"phase": "Failed"}})
    assert (copy.binds_to("p"), copy.spec("p").pod_sets[0].host_ports) == (["n1", "n2", "n3"], ())


def test_a_bind_that_is_under_way_counts():
    copy = Copy(pod("shy", affinity=repels(key=ZONE)), labelled(pod("p"), NOISY))
    copy.related.neighbours.assume(copy.cluster.pods.by_uid["shy"], "n1")
    assert copy.binds_to("p") == ["n3"]
    copy.related.neighbours.stop_assuming("shy")
    assert copy.binds_to("p") == ["n1", "n2", "n3"]


def test_a_gang_binds_nothing_while_one_of_its_nodes_is_closed():
    copy = Copy(queued_job(pods=2, labels=NOISY), pod_of_job("p0", NOISY), pod_of_job("p1", NOISY))
    copy.admit("train", "n2", "n1")
    assert len(reconcile(copy.reconcile_input("train")).action.bindings) == 2
    copy.put(on_n1(affinity=repels()))
    step = reconcile(copy.reconcile_input("train"))
    assert (step.action, [(each.kind, each.ranks) for each in step.observations]) == (
        None,
        [(ObservationKind.RANKS_LOST, (1,))],
    )
    assert copy.open_to("train") == ["n2", "n3"]


def test_anti_affinity_within_a_job_needs_no_token():
    own = {"job-name": "train"}
    copy = Copy(queued_job(pods=2, labels=own, affinity=repels(own)), pod_of_job("p0", own, affinity=repels(own)))
    (pod_set,) = copy.spec("train").pod_sets
    assert (pod_set.one_per, pod_set.host_ports, copy.related.neighbours.by_token) == ((HOSTNAME,), (), {})


@pytest.mark.parametrize(
    ("injected", "learned"),
    [
        ({"affinity": repels(key=ZONE)}, lambda spec: spec.pod_sets[0].one_per == (ZONE,)),
        (
            {"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]},
            lambda spec: spec.unsupported == ("its pods' spec.topologySpreadConstraints[0]",),
        ),
    ],
)
def test_a_rule_that_a_webhook_gives_the_pods_is_remembered_while_the_job_waits(injected, learned):
    copy = Copy(queued_job(pods=2, labels=NOISY))
    copy.admit("train", "n1", "n1")
    copy.put(pod_of_job("p0", NOISY, **injected), pod_of_job("p1", NOISY, **injected))
    step = reconcile(copy.reconcile_input("train"))
    assert (step.action, step.spec_mismatch) == (None, True)
    copy.workloads["train"] = Workload(copy.spec("train", spec_mismatch=True), WorkloadStatus(State.PENDING))
    for uid in ("p0", "p1"):
        copy.cluster.pods.drop(uid)
    assert learned(copy.spec("train"))


@pytest.mark.parametrize(("key", "leaders", "honoured"), [(HOSTNAME, 1, True), (HOSTNAME, 2, False), (ZONE, 1, False)])
def test_one_pod_set_repels_another_of_its_gang_or_the_gang_is_held(key, leaders, honoured):
    leader = queued_job(pods=leaders, affinity=repels({keys.REPLICATED_JOB: "workers"}, key))
    spec = Copy(jobset("set", {"leader": (1, leader), "workers": (1, queued_job(pods=2))})).spec("set")
    assert ports_clash(*(each.host_ports[0] for each in spec.pod_sets))
    assert bool(spec.unsupported) != honoured


def test_members_of_a_pod_group_that_repel_each_other_get_a_zone_each():
    pods = (member(labelled(pod(name, affinity=repels(key=ZONE)), NOISY), "g", 2) for name in "ab")
    spec = Copy(*pods).spec("a")
    assert (spec.unsupported, [(each.count, each.one_per) for each in spec.pod_sets]) == ((), [(2, (ZONE,))])


def test_a_preference_about_other_pods_marks_their_nodes_and_closes_none():
    wish = {"weight": 7, "podAffinityTerm": repels()["podAntiAffinity"][REQUIRED][0]}
    affinity = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
    copy = Copy(on_n1(labels=NOISY), pod("p", affinity=affinity))
    (preference,) = copy.spec("p").pod_sets[0].preferences
    (token,) = constraints.with_neighbours(copy.cluster.nodes["n1"], copy.related, {}).unmanaged_ports
    assert (preference.weight, ports_clash(preference.token, token)) == (7, True)
    assert copy.open_to("p") == copy.binds_to("p") == ["n1", "n2", "n3"]


def test_a_pod_with_thousands_of_terms_does_not_make_its_node_invalid():
    terms = [repels({"app": str(number)})["podAntiAffinity"][REQUIRED][0] for number in range(1_100)]
    copy = Copy(on_n1(affinity={"podAntiAffinity": {REQUIRED: terms}}), pod("p"))
    assert copy.open_to("p") == ["n1", "n2", "n3"]


@pytest.mark.parametrize(
    ("kind", "disk", "read_only", "shared"),
    [
        ("gcePersistentDisk", {"pdName": "d"}, (True, True), True),
        ("gcePersistentDisk", {"pdName": "d"}, (True, False), False),
        ("awsElasticBlockStore", {"volumeID": "d"}, (True, True), False),
        ("iscsi", {"iqn": "d"}, (False, True), False),
        ("rbd", {"image": "d"}, (False, False), False),
    ],
)
def test_an_inline_disk_shares_a_node_only_among_readers(kind, disk, read_only, shared):
    theirs, ours = ([{"name": "data", kind: disk | {"readOnly": each}}] for each in read_only)
    assert ("n1" in Copy(on_n1(volumes=theirs), pod("p", volumes=ours)).open_to("p")) == shared


def claim(name, access="ReadWriteOnce", **meta):
    spec = {"accessModes": [access], "storageClassName": "fast", "resources": {"requests": {"storage": "10Gi"}}}
    made = named("v1", "PersistentVolumeClaim", name, spec=spec)
    made["metadata"] |= {"namespace": "default"} | meta
    return made


def mounting(name):
    return [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]


def storage(**driver):
    fields = {"provisioner": "disks", "volumeBindingMode": "WaitForFirstConsumer"}
    return named(STORAGE, "StorageClass", "fast", **fields), named(STORAGE, "CSIDriver", "disks", spec=driver)


def capacity(zone, size, **fields):
    fields |= {"storageClassName": "fast", "capacity": size, "nodeTopology": {"matchLabels": {ZONE: zone}}}
    made = named(STORAGE, "CSIStorageCapacity", zone, **fields)
    made["metadata"]["namespace"] = "driver"
    return made


def csi_node(name, **drivers):
    listed = [{"name": driver, "allocatable": {"count": most}} for driver, most in drivers.items()]
    return named(STORAGE, "CSINode", name, spec={"drivers": listed})


def test_a_new_volume_goes_where_its_driver_reports_room():
    copy = Copy(*storage(storageCapacity=True), claim("c"), pod("p", volumes=mounting("c")), capacity("a", "9Gi"))
    assert "CSIStorageCapacity" in copy.spec("p").awaits
    copy.put(capacity("a", "1Ti", maximumVolumeSize="9Gi"), capacity("b", "10Gi"))
    assert (copy.spec("p").awaits, copy.open_to("p")) == ("", ["n3"])
    copy.put(claim("c", annotations={label_names.SELECTED_NODE: "n3"}), capacity("b", "0"))
    assert copy.spec("p").awaits == ""


def test_capacity_and_a_missing_driver_count_only_if_the_driver_says_so():
    copy = Copy(*storage(), claim("c"), pod("p", volumes=mounting("c")), csi_node("n1"), csi_node("n2", disks=None))
    assert (copy.spec("p").awaits, copy.open_to("p")) == ("", ["n1", "n2", "n3"])
    copy.put(*storage(preventPodSchedulingIfMissing=True))
    assert copy.open_to("p") == ["n2", "n3"]


def test_a_volumes_zone_label_ties_its_pod():
    disk = named("v1", "PersistentVolume", "v", spec={"capacity": {"storage": "10Gi"}})
    disk["metadata"]["labels"] = {"failure-domain.beta.kubernetes.io/zone": "b__c"}
    bound = claim("c") | {"status": {"phase": "Bound"}}
    bound["spec"]["volumeName"] = "v"
    assert Copy(disk, bound, pod("p", volumes=mounting("c"))).open_to("p") == ["n3"]


def test_ephemeral_volumes_beyond_a_nodes_limit_are_counted_in_the_next_admission():
    scratch = [{"name": "tmp", "ephemeral": {}}]
    copy = Copy(*storage(), csi_node("n1", disks=1), queued_job(pods=2, volumes=scratch))
    copy.admit("train", "n1", "n1")
    copy.put(*(each for name in ("p0", "p1") for each in (pod_of_job(name, volumes=scratch), claim(f"{name}-tmp"))))
    assert reconcile(copy.reconcile_input("train")).spec_mismatch
    copy.workloads["train"] = Workload(copy.spec("train", spec_mismatch=True), WorkloadStatus(State.PENDING))
    for uid in ("p0", "p1"):
        copy.cluster.pods.drop(uid)
    assert copy.spec("train").pod_sets[0].requests["attachable-volumes-csi-disks"] == 1


def test_a_claim_for_one_pod_holds_a_gang_that_shares_it():
    copy = Copy(*storage(), claim("c", "ReadWriteOncePod"), queued_job(pods=2, volumes=mounting("c")))
    assert "ReadWriteOncePod" in copy.spec("train").unsupported[0]


def pod_group(**spec):
    made = named(
        "scheduling.k8s.io/v1alpha2", "PodGroup", "ring", spec={"schedulingPolicy": {"gang": {"minCount": 2}}} | spec
    )
    made["metadata"]["namespace"] = "default"
    return made, *(pod(name, gpus, schedulingGroup={"podGroupName": "ring"}) for name, gpus in (("a", 0), ("b", 8)))


def test_a_pod_groups_topology_and_preemption_policy_hold_for_all_its_pods():
    spec = Copy(*pod_group(schedulingConstraints={"topology": [{"key": ZONE}]}, preemptionPolicy="Never")).spec("a")
    leader, worker = (each.topology for each in spec.pod_sets)
    assert (leader, leader.required, bool(leader.group), spec.never_preempts) == (worker, ZONE, True, True)


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"schedulingConstraints": {"topology": [{"key": ZONE}, {"key": HOSTNAME}]}}, "schedulingConstraints.topology"),
        ({"parentCompositePodGroupName": "tree"}, "parentCompositePodGroupName"),
    ],
)
def test_what_a_pod_group_asks_beyond_that_holds_it(spec, field):
    assert Copy(*pod_group(**spec)).spec("a").unsupported == (f"its PodGroup's spec.{field}",)


def test_no_mark_that_the_adapter_writes_is_reported_as_unknown():
    written = {each for each in vars(label_names).values() if isinstance(each, str) and each.startswith(keys.MOORAGE)}
    conditions = {label_names.PREEMPTED, label_names.NODE_FAULT, label_names.UNREACHABLE}
    assert written - conditions - {label_names.GATE, label_names.ALLOW_UNQUEUED} <= set(keys.WRITTEN_BY_MOORAGE)
