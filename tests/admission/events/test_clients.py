"""What a program that runs pods is told, and what a restore or pods without a queue do to the account."""

from moorage.model.admission import SubmitRequest
from moorage.model.config import ADMISSIONS, Brake, ref_of
from moorage.model.fleet import GPU
from moorage.model.ledger import RESTORED_NOTE
from moorage.model.value import replace
from moorage_admission.core.events.samples import TakeSample
from tests.support.budget_builders import lab_of
from tests.support.builders import job, node, nodes
from tests.support.lab import Lab


def test_a_submit_with_no_uid_and_a_live_name_replaces_nothing():
    lab, spec = Lab(nodes(1)), replace(job("train", source=""), uid="")
    first, repeated, other = lab.send(SubmitRequest(workloads=(spec, spec, replace(spec, priority=3)))).submissions
    assert (repeated.uid, other.problem.reason) == (first.uid, "ALREADY_EXISTS")
    assert lab.status(first.uid).priority == 0


def test_a_bare_name_finds_a_native_queue_if_the_namespace_has_no_such_local_queue():
    lab = lab_of(1)
    lab.run(job("w", queue="a"))
    assert lab.status("w").queue == "Queue/a"


def test_after_a_restore_with_no_adapter_nothing_starts_until_an_admin_resumes():
    lab = Lab(nodes(1))
    lab.stored.note(RESTORED_NOTE, b"")
    lab.restart()
    lab.submit(job("new"))
    lab.restart()
    assert lab.why("new") == "PAUSED"
    lab.apply(removed_config=(ref_of(Brake(ADMISSIONS)),))
    lab.restart()
    assert lab.admitted() == ["new"]


def test_after_a_restore_an_adapters_full_view_is_enough():
    lab = Lab([])
    lab.sync(nodes=tuple(nodes(1)), complete=True)
    lab.stored.note(RESTORED_NOTE, b"")
    lab.restart()
    lab.sync(nodes=tuple(nodes(1)), workloads=(job("new"),), complete=True)
    assert lab.admitted() == ["new"]


def test_the_gpu_time_of_pods_with_no_queue_is_reported_as_unqueued():
    lab = Lab([node("n1", unmanaged={GPU: 3}), node("n2", unmanaged={"cpu": 1_000})])
    lab.send(TakeSample(30_000))
    [interval] = lab.stored.intervals.values()
    assert (interval.queue, interval.milli_gpus, interval.end_at_ms - interval.start_at_ms) == (
        "unqueued",
        3_000,
        30_000,
    )
