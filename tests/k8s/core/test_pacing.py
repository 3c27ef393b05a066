"""A node is sent one pod at a time until its kubelet accepts one."""

from moorage.model.fleet import GPU, PodSet
from moorage.model.value import replace
from moorage_k8s.core.model.objects import Phase, Pod
from moorage_k8s.core.reconcile.actions import Binding
from moorage_k8s.core.reconcile.pacing import ANSWER_TIMEOUT_MS, OPEN_MS, BindPacer

NOW_MS = 100_000
ACCEPTED = Pod("probe", node="n1", started_at_ms=NOW_MS)
REJECTED = replace(ACCEPTED, phase=Phase.FAILED)


def to(node, *uids, resource=GPU):
    return [Binding(Pod(uid, needs=PodSet(requests={resource: 1})), node) for uid in uids]


def sent(pacer, bindings, now_ms=NOW_MS):
    return [each.pod.uid for each in pacer.allow("other", bindings, now_ms)[0]]


def probing(resource=GPU):
    """The workload `first` has sent its probe to n1, and the workload `other` waits for the answer."""
    pacer = BindPacer({"n1", "n2"})
    pacer.allow("first", to("n1", "probe", resource=resource), NOW_MS)
    assert pacer.allow("other", to("n1", "a", "b"), NOW_MS) == ([], NOW_MS + ANSWER_TIMEOUT_MS)
    return pacer


def test_each_node_gets_one_pod_of_a_gang_first():
    assert sent(BindPacer({"n1", "n2"}), to("n1", "a", "b") + to("n2", "c", "d")) == ["a", "c"]


def test_a_node_that_no_kubelet_has_registered_is_not_waited_for():
    assert sent(BindPacer(()), to("n1", "a", "b")) == ["a", "b"]


def test_an_acceptance_lets_the_waiting_pods_go_together_but_not_a_later_burst():
    pacer = probing()
    assert pacer.take_answers("first", {"probe": replace(ACCEPTED, started_at_ms=0)}, (), NOW_MS) == set()
    assert pacer.take_answers("first", {"probe": ACCEPTED}, (), NOW_MS) == {"other"}
    assert sent(pacer, to("n1", "a", "b")) == ["a", "b"]
    assert sent(pacer, to("n1", "c", "d"), NOW_MS + OPEN_MS) == ["c"]


def test_a_pod_with_no_gpu_does_not_vouch_for_the_gpus():
    pacer = probing(resource="cpu")
    pacer.take_answers("first", {"probe": ACCEPTED}, (), NOW_MS)
    assert sent(pacer, to("n1", "a", "b")) == ["a"]


def test_after_a_rejection_one_more_pod_goes_and_only_once_admission_has_heard():
    pacer = probing()
    pacer.take_answers("first", {"probe": REJECTED}, {"n1"}, NOW_MS)
    assert sent(pacer, to("n1", "a", "b")) == []
    assert pacer.take_answers("first", {"probe": REJECTED}, (), NOW_MS) == {"other"}
    assert sent(pacer, to("n1", "a", "b")) == ["a"]


def test_a_probe_that_is_deleted_or_was_never_bound_is_replaced():
    for pods in ({}, {"probe": Pod("probe")}):
        pacer = probing()
        assert pacer.take_answers("first", pods, (), NOW_MS) == {"other"}
        assert sent(pacer, to("n1", "a", "b")) == ["a"]


def test_a_silent_kubelet_holds_pods_up_only_until_the_timeout():
    assert sent(probing(), to("n1", "a", "b"), NOW_MS + ANSWER_TIMEOUT_MS) == ["a", "b"]


def test_a_node_that_replaces_another_of_its_name_is_probed_afresh():
    pacer = probing()
    pacer.forget_node("n1")
    assert sent(pacer, to("n1", "a", "b")) == ["a"]
    assert pacer.take_answers("first", {"probe": ACCEPTED}, (), NOW_MS) == set()
