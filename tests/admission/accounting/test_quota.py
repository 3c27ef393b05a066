from moorage.model.config import FlavorQuota, Namespace, ObjectRef, PriorityClass, Quota, ResourceGroup, Topology
from moorage.model.fleet import GPU, SUBBLOCK, PodSet, Requirement, Selector, Taint, Toleration
from moorage.model.value import replace
from moorage.model.workload import Shortfall
from tests.support.builders import flavor, group, job, node, nodes, team
from tests.support.lab import Lab


def two_pools(**nominal):
    fleet = [node("x1", labels={"pool": "x"}), node("y1", labels={"pool": "y"})]
    return Lab(fleet, flavor("x"), flavor("y"), *team("a", groups=[group(**nominal)]))


def test_work_over_quota_waits_and_starts_when_quota_returns():
    lab = Lab(nodes(4), *team("a", 16))
    lab.submit(job("first", "2x8"), job("second", "1x8"))
    assert lab.admitted() == ["first"]
    assert lab.status("second").wait.shortfall == Shortfall("ClusterQueue/a", "any", GPU, needed=8, available=0)
    lab.finish("first")
    assert lab.admitted() == ["second"]


def test_work_larger_than_the_whole_quota_waits_until_the_quota_is_raised():
    lab = Lab(nodes(4), *team("a", 8))
    lab.submit(job("big", "2x8"))
    assert lab.why("big") == "OVER_QUOTA"
    lab.apply(*team("a", 16))
    assert lab.admitted() == ["big"]


def test_priority_goes_before_age_and_age_before_name():
    lab = Lab(nodes(1), *team("a"), PriorityClass("WorkloadPriorityClass/high", 10))
    lab.run(job("running"))
    for spec in job("z-old"), job("a-young"), job("urgent", priority_class="WorkloadPriorityClass/high"):
        lab.submit(spec)
    order = ["running"]
    for _ in range(3):
        lab.finish(order[-1])
        order += lab.admitted()
    assert order == ["running", "urgent", "z-old", "a-young"]


def test_a_gang_of_four_with_room_for_three_takes_nothing():
    lab = Lab(nodes(3))
    lab.submit(job("gang", "4x8"))
    assert (lab.why("gang"), lab.used("a"), lab.free_gpus()) == ("NEVER_FITS", 0, 24)
    lab.apply(nodes=[node("n4")])
    assert sorted(lab.nodes_of("gang")) == ["n1", "n2", "n3", "n4"]


def test_scattered_gpus_do_not_admit_a_whole_node_pod():
    lab = Lab([node(f"n{i}", unmanaged={GPU: 8 - free}) for i, free in enumerate((1, 1, 4, 2))])
    lab.submit(job("whole"))
    assert lab.why("whole") == "FULL_NOW"


def test_quota_pencilled_in_for_a_gang_without_nodes_goes_to_the_next_in_line():
    lab = Lab(nodes(2), *team("a", 24))
    lab.submit(job("too-big", "3x8"), job("next", "2x8"), job("last", "1x1"))
    assert lab.admitted() == ["next"]


def test_the_next_flavor_is_tried_when_the_first_lacks_quota_or_nodes():
    for quota_of_x in 8, 80:
        lab = two_pools(x=quota_of_x, y=8)
        lab.submit(job("one"), job("two"))
        assert (lab.nodes_of("one"), lab.nodes_of("two")) == (["x1"], ["y1"])
        assert lab.status("two").assignments[0].flavors == {GPU: "y"}


def test_pod_sets_may_take_different_flavors():
    lab = two_pools(x=8, y=8)
    lab.submit(replace(job("pair"), pod_sets=(PodSet("one", 1, {GPU: 8}), PodSet("two", 1, {GPU: 8}))))
    assert lab.nodes_of("pair") == ["x1", "y1"]


def test_a_flavors_toleration_opens_its_tainted_nodes_and_reaches_the_assignment():
    toleration = Toleration(GPU, "Exists")
    tainted = node("x1", labels={"pool": "x"}, taints=(Taint(GPU, "present", "NoSchedule"),))
    lab = Lab([tainted], flavor("x"), *team("a", groups=[group(x=8)]))
    lab.submit(job("one"))
    assert lab.why("one") == "NEVER_FITS"
    lab.apply(flavor("x", tolerations=(toleration,)))
    assert lab.status("one").assignments[0].tolerations == (toleration,)


def test_a_resource_that_the_queue_does_not_cover_counts_against_nodes_only():
    lab = Lab([node("n1", cpu=4_000)])
    lab.submit(job("one", "1x1", cpu=3_000), job("two", "1x1", cpu=3_000))
    assert (lab.admitted(), lab.why("two")) == (["one"], "FULL_NOW")


def test_a_quota_of_pods_counts_pods():
    lab = Lab(nodes(1), *team("a", groups=[ResourceGroup((FlavorQuota("any", (Quota("pods", 3),)),))]))
    lab.submit(job("one", "2x1"), job("two", "2x1"))
    assert (lab.admitted(), lab.status("two").wait.shortfall.resource) == (["one"], "pods")


def test_a_missing_object_is_named_and_the_work_starts_when_it_arrives():
    lab = Lab([node("x1", labels={"pool": "x"})])
    lab.submit(job("one", queue="b", priority_class="PriorityClass/p"))
    local_queue, cluster_queue = reversed(team("b", groups=[group(x=8)]))
    for ref, item in [
        (ObjectRef("queues", "LocalQueue/default/b"), local_queue),
        (ObjectRef("queues", "ClusterQueue/b"), cluster_queue),
        (ObjectRef("flavors", "x"), flavor("x", topology="t")),
        (ObjectRef("topologies", "t"), Topology("t", (SUBBLOCK,))),
        (ObjectRef("priority_classes", "PriorityClass/p"), PriorityClass("PriorityClass/p")),
    ]:
        assert lab.status("one").wait.object == ref
        lab.apply(item)
    assert lab.admitted() == ["one"]


def test_a_cluster_queue_takes_only_the_namespaces_that_it_selects():
    research = Selector((Requirement("team", "In", ("research",)),))
    lab = Lab(nodes(2), *team("a", namespace_selector=research), *team("b", namespace_selector=None))
    lab.submit(job("one"), job("two", queue="b"), job("three", queue="LocalQueue/default/a", namespace="other"))
    assert [lab.why(uid) for uid in ("one", "two", "three")] == ["NOT_ALLOWED"] * 3
    lab.apply(Namespace("default", {"team": "research"}), Namespace("other", {"team": "research"}))
    assert lab.admitted() == ["one"]


def test_running_work_stays_charged_when_its_queue_is_deleted_or_its_quota_lowered():
    lab = Lab(nodes(2), *team("a", 16))
    lab.run(job("one", "2x8"))
    lab.apply(team("a", 4)[0], removed_config=(ObjectRef("queues", "LocalQueue/default/a"),))
    lab.wait(10)
    assert (lab.admitted(), lab.used("a")) == (["one"], 16)
    lab.finish("one")
    assert (lab.used("a"), lab.gpu_seconds("one")) == (0, 160)
