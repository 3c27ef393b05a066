"""`moorage submit` for arrays and elastic gangs."""

import json

from tests.support.commands import ROOT, eventually, moorage, moorage_up, succeed


def test_an_array_is_one_workload_that_shows_what_it_holds(tmp_path):
    (tmp_path / "nodes.csv").write_text("name,gpus\nn1,4\n")
    with moorage_up(tmp_path, "--data", tmp_path) as up:
        succeed(
            "apply", "-f", tmp_path / "nodes.csv", "-f", ROOT / "examples/training/queues.yaml", "--server", up.grpc
        )
        submit = "submit", "sweep", "--queue=training", "--server", up.grpc
        job = json.loads(succeed(*submit, "--array=10000", "--dry-run", "-o", "json"))
        assert (job["spec"]["completions"], job["spec"]["parallelism"]) == (10_000, 1_000)
        assert "--min-pods: is 4" in moorage(*submit, "--pods=2", "--min-pods=4").stderr
        succeed(*submit, "--array=100")
        eventually(lambda: [(each["size"], each["gpus"]) for each in up.get("workloads")] == [("4 of 100", 4)])
