"""Quota in a tree: who may borrow how much, and from whom."""

import random

import pytest

from moorage.model.config import Queue
from tests.support.builders import HIGH, cohort, flavor, group, job, jobs, node, nodes, queue_refs, quota, team
from tests.support.lab import Lab


def test_queues_without_a_cohort_neither_borrow_nor_lend():
    lab = Lab(nodes(2), *team("a", 8), *team("b", 8))
    lab.submit(*jobs(2))
    assert (lab.admitted(), lab.why("a2")) == (["a1"], "OVER_QUOTA")


@pytest.mark.parametrize(("limit", "used"), [(None, 32), (8, 16), (7, 8), (0, 8)])
def test_a_queue_borrows_idle_quota_up_to_its_limit_and_no_limit_is_not_zero(limit, used):
    lab = Lab(nodes(6), *team("a", 8, cohort="c", limits={"borrowing_limit": limit}), *team("b", 24, cohort="c"))
    lab.submit(*jobs(6))
    assert (lab.used("a"), lab.borrowed("a"), lab.used("c", "Cohort")) == (used, used - 8, used)
    assert lab.why("a6") == "OVER_QUOTA"


@pytest.mark.parametrize(("limit", "lent"), [(None, 24), (8, 8), (0, 0)])
def test_what_a_queue_does_not_lend_stays_its_own(limit, lent):
    lab = Lab(nodes(6), *team("a", 24, cohort="c", limits={"lending_limit": limit}), *team("b", 0, cohort="c"))
    lab.submit(*jobs(4, "b"))
    lab.submit(*jobs(4, "a"))
    assert (lab.used("b"), lab.used("a")) == (lent, 24 - lent)


def test_a_queue_uses_its_private_quota_before_what_it_lends():
    lab = Lab(nodes(4), *team("a", 16, cohort="c", limits={"lending_limit": 8}), *team("b", 0, cohort="c"))
    lab.run(job("own"))
    lab.submit(*jobs(2, "b"))
    assert lab.admitted() == ["b1", "own"]


def test_a_cohorts_quota_adds_to_its_childrens():
    lab = Lab(nodes(5), cohort("c", 8), *team("a", 16, cohort="c"))
    lab.submit(*jobs(5))
    assert (lab.used("a"), lab.borrowed("a"), lab.borrowed("c", "Cohort")) == (24, 8, 0)


@pytest.mark.parametrize("depth", [1, 2, 5, 25])
def test_quota_is_lent_across_a_tree_of_any_depth(depth):
    chains = [cohort(f"{side}{n}", parent=f"{side}{n - 1}" if n else "root") for side in "lr" for n in range(depth)]
    lab = Lab(nodes(3), *chains, *team("a", 0, cohort=f"l{depth - 1}"), *team("b", 16, cohort=f"r{depth - 1}"))
    lab.submit(*jobs(3))
    assert (lab.admitted(), lab.borrowed("l0", "Cohort"), lab.used("root", "Cohort")) == (["a1", "a2"], 16, 16)


def test_a_cohorts_borrowing_limit_binds_its_whole_subtree():
    limited = cohort("c", 0, "root", {"borrowing_limit": 8})
    lab = Lab(nodes(6), cohort("root", 40), limited, *team("a", 8, cohort="c"), *team("b", 0, cohort="c"))
    lab.submit(*jobs(1, "b"))
    lab.submit(*jobs(3, "a"))
    assert (lab.admitted(), lab.why("a2")) == (["a1", "b1"], "OVER_QUOTA")


def test_a_cohorts_lending_limit_binds_outsiders_only_and_may_exceed_its_own_quota():
    teams = *team("a", 24, cohort="c"), *team("in", 0, cohort="c"), *team("out", 0, cohort="root")
    lab = Lab(nodes(6), cohort("c", 0, "root", {"lending_limit": 8}), *teams)
    lab.submit(*jobs(3, "out"))
    lab.submit(*jobs(3, "in"))
    assert (lab.used("out"), lab.used("in")) == (8, 16)


def test_a_queue_borrows_only_the_flavors_that_it_lists():
    teams = *team("a", groups=[group(x=0)], cohort="c"), *team("b", groups=[group(y=8)], cohort="c")
    lab = Lab([node("x1", labels={"pool": "x"}), node("y1", labels={"pool": "y"})], flavor("x"), flavor("y"), *teams)
    lab.submit(job("one"))
    assert lab.why("one") == "OVER_QUOTA"
    lab.apply(*team("a", groups=[group(x=0, y=0)], cohort="c"))
    assert lab.nodes_of("one") == ["y1"]


def test_lent_quota_is_not_taken_back_by_default():
    lab = Lab(nodes(2), *team("a", 8, cohort="c"), *team("b", 0, cohort="c"))
    lab.run(job("borrower", queue="b"))
    lab.submit(job("owner", priority=HIGH))
    assert (lab.admitted(), lab.why("owner")) == (["borrower"], "OVER_QUOTA")
    lab.finish("borrower")
    assert lab.admitted() == ["owner"]


def test_an_owner_goes_before_a_borrower_of_any_priority_or_age():
    lab = Lab(nodes(1), *team("a", 8, cohort="c"), *team("b", 0, cohort="c"))
    lab.run(job("running", queue="b"))
    lab.submit(job("borrower", queue="b", priority=HIGH))
    lab.submit(job("owner"))
    assert lab.order_of_starts() == ["owner", "borrower"]


def test_borrowing_from_nearby_goes_before_borrowing_from_afar():
    teams = *team("idle", 8, cohort="c"), *team("near", 0, cohort="c"), *team("far", 0, cohort="root")
    lab = Lab(nodes(1), cohort("c", parent="root"), *teams)
    lab.run(job("running", queue="idle"))
    lab.submit(job("far", queue="far", priority=HIGH), job("near", queue="near"))
    assert lab.order_of_starts() == ["near", "far"]


def test_borrowers_go_by_priority_and_then_age():
    lab = Lab(nodes(1), cohort("c", 8), *team("a", 0, cohort="c"), *team("b", 0, cohort="c"))
    lab.run(job("running"))
    lab.submit(job("old", queue="b"), job("young"), job("urgent", priority=HIGH))
    assert lab.order_of_starts() == ["urgent", "old", "young"]


def test_a_native_queue_without_quota_uses_that_of_its_nearest_ancestor():
    lab = Lab(nodes(2), *team("a", 8), Queue("Queue/lab", "ClusterQueue/a"), Queue("Queue/ada", "Queue/lab"))
    lab.submit(job("one", queue="Queue/ada"), job("two"))
    assert (lab.admitted(), lab.status("one").quota_queue) == (["one"], "ClusterQueue/a")
    assert (lab.used("lab", "Queue"), lab.used("a")) == (8, 8)


@pytest.mark.parametrize("parent", ["Cohort/c", "ClusterQueue/a", "LocalQueue/default/a"])
def test_a_native_queue_with_quota_borrows_through_any_kind_of_parent(parent):
    lab = Lab(nodes(3), *team("a", 8, cohort="c"), Queue("Queue/q", parent, quota(8)))
    lab.submit(*jobs(3, "Queue/q", prefix="q"))
    assert (lab.admitted(), lab.borrowed("q", "Queue")) == (["q1", "q2"], 8)


@pytest.mark.parametrize(
    "edit",
    [
        {"removed_config": queue_refs("ClusterQueue/b")},
        {"config": team("b", 0, cohort="inner")},
        {"config": team("b", 8, cohort="elsewhere")},
        {"config": team("b", 8)},
        {"config": team("b", 8, cohort="inner", limits={"lending_limit": 0})},
        {"config": [cohort("inner", parent="elsewhere")]},
        {"removed_config": queue_refs("Cohort/inner")},
    ],
    ids=["deleted", "lowered", "moved", "detached", "unlent", "cohort moved", "cohort deleted"],
)
def test_quota_that_leaves_the_tree_can_no_longer_be_borrowed(edit):
    lender = [cohort("inner", parent="root"), *team("b", 8, cohort="inner")]
    lab = Lab(nodes(2), *team("a", 0, cohort="root"), *lender)
    lab.apply(*edit.get("config", ()), removed_config=edit.get("removed_config", ()))
    lab.submit(*jobs(2))
    assert lab.admitted() == []
    lab.apply(*lender)
    assert lab.admitted() == ["a1"]


def test_a_queue_that_moves_takes_its_usage_with_it():
    teams = *team("a", 0, cohort="old"), *team("b", 0, cohort="old"), *team("c", 0, cohort="new")
    lab = Lab(nodes(3), cohort("old", 8), cohort("new", 8), *teams)
    lab.run(job("a1"))
    lab.submit(job("b1", queue="b"))
    lab.apply(*team("a", 0, cohort="new"))
    lab.submit(job("c1", queue="c"))
    assert (lab.admitted(), lab.used("old", "Cohort"), lab.used("new", "Cohort")) == (["a1", "b1"], 8, 8)
    lab.finish("a1")
    assert lab.admitted() == ["b1", "c1"]


class Arithmetic:
    """Kueue's quota formulas, written out with no caching."""

    def __init__(self, queues):
        self.queues = {each.name: each for each in queues if each.resource_groups}
        self.running = {}

    def quota(self, name):
        return self.queues[name].resource_groups[0].flavors[0].quotas[0]

    def children(self, name):
        return [each.name for each in self.queues.values() if each.parent == name]

    def total(self, name):
        return self.quota(name).nominal + sum(self.total(each) - self.private(each) for each in self.children(name))

    def private(self, name):
        limit = self.quota(name).lending_limit
        return 0 if limit is None else max(0, self.total(name) - limit)

    def used(self, name):
        own = sum(gpus for queue, gpus in self.running.values() if queue == name)
        return own + sum(max(0, self.used(each) - self.private(each)) for each in self.children(name))

    def free(self, name):
        total, private, used = self.total(name), self.private(name), self.used(name)
        if not (parent := self.queues[name].parent):
            return total - used
        outside, limit = self.free(parent), self.quota(name).borrowing_limit
        if limit is not None:
            outside = min(outside, total - private - max(0, used - private) + limit)
        return max(0, private - used) + outside


@pytest.mark.parametrize("seed", range(25))
def test_a_workload_starts_exactly_when_kueues_arithmetic_has_room_for_it(seed):
    dice = random.Random(seed)

    def limits(most_lent):
        lent = dice.randint(0, most_lent)
        return {"borrowing_limit": dice.choice([None, dice.randrange(8)]), "lending_limit": dice.choice([None, lent])}

    config = [cohort("c0", dice.randrange(4))]
    config += [cohort(f"c{n}", dice.randrange(4), f"c{dice.randrange(n)}", limits(12)) for n in range(1, 4)]
    for name in "abcde":
        nominal = dice.randrange(9)
        config += team(name, nominal, cohort=f"c{dice.randrange(4)}", limits=limits(nominal))
    lab, paper = Lab(nodes(1, gpus=100), *config), Arithmetic(config)
    for number in range(40):
        uid, name, gpus = f"w{number}", dice.choice("abcde"), dice.randint(1, 6)
        lab.submit(job(uid, f"1x{gpus}", name))
        if paper.free(f"ClusterQueue/{name}") >= gpus:
            paper.running[uid] = f"ClusterQueue/{name}", gpus
        else:
            assert lab.why(uid) == "OVER_QUOTA"
            lab.cancel(uid)
        assert lab.admitted() == sorted(paper.running)
        if paper.running and dice.random() < 0.3:
            ended = dice.choice(sorted(paper.running))
            lab.finish(ended)
            del paper.running[ended]
