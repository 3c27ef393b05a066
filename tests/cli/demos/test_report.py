from moorage.model.fleet import PodSet
from moorage.model.workload import Workload, WorkloadSpec
from moorage_cli.demos.report import show_ranks
from moorage_sandbox.nodes import gke_nodes


def test_a_range_of_nodes_holds_none_that_the_job_did_not_get(capsys):
    places = ["s0-h0", "s0-h0", "s0-h1", "s0-h3", "s1-h0"]
    pods = [
        {
            "metadata": {
                "labels": {"batch.kubernetes.io/job-name": "train"},
                "annotations": {"batch.kubernetes.io/job-completion-index": str(rank)},
            },
            "spec": {"nodeName": f"b0-{place}-n0"},
        }
        for rank, place in enumerate(places)
    ]
    show_ranks([Workload(WorkloadSpec(name="train", pod_sets=(PodSet(count=5),)))], pods, gke_nodes(1, 2, 4))
    assert [line.split() for line in capsys.readouterr().out.splitlines()[-3:]] == [
        ["0-2", "b0", "b0-s0", "b0-s0-h0-n0", "..", "b0-s0-h1-n0"],
        ["3", "b0", "b0-s0", "b0-s0-h3-n0"],
        ["4", "b0", "b0-s1", "b0-s1-h0-n0"],
    ]
