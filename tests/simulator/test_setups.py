"""How a trace's queues, a configuration and a policy are joined."""

import pytest

from moorage.manifests.files import read_files
from moorage.model.config import Budget, Queue, Settings, Terms
from moorage.model.errors import MoorageError
from tests.support.commands import ROOT
from tests.support.traces import HOUR, job, setup_for

TIERED = list(read_files(sorted((ROOT / "examples/tiered/queues").iterdir())).config.objects())
TREE = [
    Queue("Queue/lab", terms=Terms(min_runtime_ms=60_000, notice_ms=5_000)),
    Queue("Queue/big", "Queue/lab", budget=Budget(percent=50), terms=Terms(max_min_runtime_ms=120_000)),
    Queue("Queue/one", "Queue/big", budget=Budget(weight=1)),
    Queue("Queue/three", "Queue/big", budget=Budget(weight=3)),
    Queue("Queue/rest", "Queue/lab", budget=Budget(weight=1)),
    Queue("Queue/none", "Queue/lab"),
]


def lines(*queues, **options):
    return setup_for([job(name, queue=name) for name in queues], **options).lines


@pytest.mark.parametrize(
    ("text", "queue", "namespace"),
    [
        ("shared-multi", "Queue/shared-multi", "default"),
        ("Queue/shared-multi", "Queue/shared-multi", "default"),
        ("speech/guaranteed", "LocalQueue/speech/guaranteed", "speech"),
        ("LocalQueue/speech/guaranteed", "LocalQueue/speech/guaranteed", "speech"),
        ("vision", "LocalQueue/vision/guaranteed", "vision"),
    ],
)
def test_a_trace_names_a_queue_of_the_files(text, queue, namespace):
    line = lines(text, config=TIERED)[text]
    assert (line.queue, line.namespace) == (queue, namespace)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("guaranteed", "could mean any of LocalQueue/speech/guaranteed, LocalQueue/vision/guaranteed"),
        ("visoin", 'has no queue "visoin". Did you mean "vision"'),
        ("lonely", "ClusterQueue/lonely has no LocalQueue"),
    ],
)
def test_a_name_that_is_not_one_queue_is_refused(text, message):
    with pytest.raises(MoorageError, match=message):
        lines(text, config=[*TIERED, Queue("ClusterQueue/lonely")])


@pytest.mark.parametrize("policy", ["budgets", "fifo"])
def test_what_is_owed_follows_the_budgets_as_written(policy):
    found = lines("one", "three", "rest", "none", nodes=10, config=TREE, policy=policy)
    assert {name: each.budget_gpus for name, each in found.items()} == {"one": 10, "three": 30, "rest": 40, "none": 0}


def test_without_budgets_queues_are_owed_equal_parts_of_their_quota():
    found = lines("preemptible-low", "preemptible-high", "vision", nodes=18, config=TIERED)
    assert [each.budget_gpus for each in found.values()] == [16, 16, 16]


def test_files_with_settings_alone_keep_the_equal_budgets():
    setup = setup_for([job("1"), job("2", queue="b")], config=[Settings("default", budget_window_ms=1_000)])
    assert [each.budget_gpus for each in setup.lines.values()] == [4, 4]
    assert setup.config.settings[0].budget_window_ms == 1_000


def test_there_is_no_notice():
    assert {queue.terms.notice_ms for queue in setup_for([job("it", queue="one")], config=TREE).config.queues} == {0}


@pytest.mark.parametrize(("config", "cap_s", "cap"), [((), 8 * HOUR, "8h"), (TREE, 120, "2m")])
def test_a_minimum_runtime_above_the_cap_is_refused(config, cap_s, cap):
    setup_for([job("it", queue="one", min_runtime_ms=cap_s * 1000)], config=config)
    with pytest.raises(MoorageError, match=rf"t.csv:7: min_runtime_s: .* is above the cap of {cap} in queue"):
        setup_for([job("it", queue="one", min_runtime_ms=cap_s * 1000 + 1, origin="t.csv:7")], config=config)


def test_an_unknown_level_is_refused():
    with pytest.raises(MoorageError, match=r't.csv:2: topology: unknown topology level "blok". Did you mean "block"'):
        setup_for([job("it", level="blok", origin="t.csv:2")])


def test_flavors_that_select_no_node_are_named():
    warnings = setup_for([job("it", queue="vision")], config=TIERED).warnings
    assert len(warnings) == 3
    assert warnings[0].startswith("No node has cloud.google.com/gke-nodepool=reserved")
