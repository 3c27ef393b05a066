"""Budgets and terms, on queues, settings and workloads."""

import pytest

from moorage.manifests.nodes import read_node
from moorage.model.config import NEVER, Budget, Settings, Terms
from tests.manifests.inputs import (
    K,
    cluster_queue,
    job,
    jobset,
    kueue,
    line_at,
    native,
    pod,
    read,
    refusal,
    template,
    workload,
)

MINUTE, HOUR = 60_000, 3_600_000
MIN_RUNTIME, INTERVAL = "moorage.dev/min-runtime", "moorage.dev/checkpoint-interval"


def queue(**spec):
    [value] = read(native("Queue", **{"parent": "lab"} | spec)).config.queues
    return value


def marked(manifest, place="annotations", **marks):
    manifest["metadata"][place] = {f"moorage.dev/{key.replace('_', '-')}": value for key, value in marks.items()}
    return manifest


@pytest.mark.parametrize(
    ("written", "budget"),
    [("35%", Budget(35)), (" 2.5 %", Budget(2.5)), ("0%", Budget()), (2, Budget(weight=2)), ("0.5", Budget(0, 0.5))],
)
def test_a_budget_is_a_percentage_or_a_weight(written, budget):
    assert queue(budget=written).budget == budget


def test_every_term_of_a_queue():
    terms = {"minRuntime": "4h", "maxMinRuntime": "1d", "notice": 0, "restartCost": "2m", "unsavedCap": "30m"}
    read_back = queue(**terms, reserveAfter="Never", reserveGpus=4)
    assert read_back.terms == Terms(4 * HOUR, 24 * HOUR, 0, 2 * MINUTE, 30 * MINUTE, NEVER)
    assert (read_back.reserve_gpus, read_back.budget) == (4, None)
    assert queue().terms == Terms()


@pytest.mark.parametrize(
    ("spec", "line", "cause"),
    [
        ({"budget": "135%"}, "budget: 135%", "above 100%"),
        ({"budget": "-5%"}, "budget: -5%", "negative"),
        ({"budget": "3,5%"}, "budget: 3,5%", "not a budget"),
        ({"budget": True}, "budget: true", "not a budget"),
        ({"budget": "5%", "parent": None}, "budget: 5%", "Name a parent"),
        ({"minRuntime": "9h", "maxMinRuntime": "8h"}, "minRuntime: 9h", "above the cap of 8h"),
        ({"minRuntime": 8}, "minRuntime: 8", "not a duration"),
        ({"reserveAfter": "no more"}, "reserveAfter: no more", "never"),
        ({"reserveGpus": -1}, "reserveGpus: -1", "out of range"),
    ],
)
def test_a_bad_term_is_refused_at_its_line(spec, line, cause):
    error = refusal(queue, **spec)
    assert line_at(error) == line
    assert cause in error.message


def test_kueues_queues_take_terms_from_annotations():
    pool = marked(cluster_queue(), min_runtime="2h", reserve_after="never", reserve_gpus="8")
    bundle = read(pool, marked(kueue("LocalQueue", {"clusterQueue": "team"}), budget="35%"))
    above, below = bundle.config.queues
    assert (above.terms, above.reserve_gpus) == (Terms(min_runtime_ms=2 * HOUR, reserve_after_ms=NEVER), 8)
    assert (below.budget, bundle.warnings) == (Budget(35), ())


def test_a_term_in_a_label_of_a_queue_gives_a_warning():
    [warning] = read(marked(cluster_queue(), "labels", notice="1m")).warnings
    assert "Make it an annotation" in warning.message


def test_the_settings_of_budgets_and_drains():
    spec = {"reserveAfter": "never", "budgetWindow": "7d", "budgetHalfLife": "12h", "gpuWeights": {"l4": 0.25}}
    signs = {"drainTaints": ["a"], "drainConditions": ["B"], "drainTimeLabels": ["c/d"]}
    assert read(native("Settings", "default", **spec, **signs, maxEvictedGpusPerMinute=64)).config.settings == (
        Settings(
            name="default",
            reserve_after_ms=NEVER,
            budget_window_ms=168 * HOUR,
            budget_half_life_ms=12 * HOUR,
            gpu_weights={"l4": 0.25},
            drain_taints=("a",),
            drain_conditions=("B",),
            drain_time_labels=("c/d",),
            max_evicted_gpus_per_minute=64,
        ),
    )


@pytest.mark.parametrize("place", ["labels", "annotations"])
@pytest.mark.parametrize(("written", "ms"), [("15m", 15 * MINUTE), ("900", 15 * MINUTE), ("0", 0)])
def test_a_workload_asks_for_its_runtime_in_a_label_or_an_annotation(place, written, ms):
    marks = {place: {MIN_RUNTIME: written, INTERVAL: written}}
    for spec in workload(job(meta=marks)), workload(job(pod=template(**marks))):
        assert (spec.min_runtime_ms, spec.checkpoint_interval_ms) == (ms, ms)
    assert workload(job()).min_runtime_ms is None


def test_a_runtime_that_is_unreadable_or_given_in_two_ways_is_refused():
    assert "not a duration" in refusal(workload, job(meta={"labels": {MIN_RUNTIME: "long"}})).message
    both = {"labels": {MIN_RUNTIME: "1h"}, "annotations": {MIN_RUNTIME: "2h"}}
    assert "differs" in refusal(workload, job(meta=both)).message


def test_the_grace_period_is_that_of_the_slowest_pod():
    assert workload(job()).grace_ms == 30_000
    assert workload(job(pod=template(terminationGracePeriodSeconds=0))).grace_ms == 0
    slow = template(terminationGracePeriodSeconds=600)
    assert workload(jobset(a=(1, 1, template()), b=(1, 1, slow))).grace_ms == 600_000


def test_only_pods_without_a_controller_run_once():
    member = pod("a", labels={f"{K}pod-group-name": "g"}, annotations={f"{K}pod-group-total-count": "1"})
    assert [workload(each).once for each in (pod("a"), member, job())] == [True, True, False]


def test_a_node_lists_its_true_conditions():
    states = {"Ready": "True", "Maintenance": "True", "DiskPressure": "False", "Faulty": "Unknown"}
    conditions = [{"type": kind, "status": status} for kind, status in states.items()]
    node = read_node({"metadata": {"name": "n"}, "status": {"conditions": conditions}})
    assert (node.conditions, node.not_ready) == (("Maintenance",), False)
