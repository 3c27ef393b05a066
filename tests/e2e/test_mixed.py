"""examples/mixed, through `moorage up` and the command line."""

import json
import re

import pytest

from tests.support.commands import ROOT, eventually, moorage_up, succeed

pytestmark = pytest.mark.slow

MIXED = ROOT / "examples" / "mixed"
H100, MI300, MIG = "nvidia.com/gpu", "amd.com/gpu", "nvidia.com/mig-1g.10gb"


def test_both_lanes_and_the_budgets_get_their_hardware_and_every_accelerator_is_charged(tmp_path):
    with moorage_up(tmp_path, "--data", tmp_path) as up:

        def moorage(*args):
            return succeed(*args, MOORAGE_SERVER=up.grpc)

        def starts(name, queue, pods, gpus, resource):
            moorage("submit", name, "-q", queue, f"--pods={pods}", f"--gpus={gpus}", f"--resource={resource}", "--wait")

        def workloads():
            return {each["name"]: each for each in up.get("workloads")}

        moorage("apply", "-f", MIXED / "queues.yaml", "-f", MIXED / "nodes.csv")
        starts("sweep-amd", "opportunistic", 4, 8, MI300)
        starts("sweep-h100", "opportunistic", 8, 8, H100)
        starts("pretrain", "language", 2, 8, MI300)
        starts("serve", "guaranteed", 2, 8, H100)
        starts("notebook", "students", 1, 1, MIG)

        eventually(lambda: workloads()["pretrain"]["funding"] == workloads()["notebook"]["funding"] == "FUNDED")
        found = workloads()
        assert [found[name]["state"] for name in ("sweep-amd", "sweep-h100")] == ["PENDING"] * 2
        pools = [
            {node.partition("-")[0] for node in found[name]["nodes"]} for name in ("pretrain", "serve", "notebook")
        ]
        assert pools == [{"mi300"}, {"h100"}, {"mig"}]
        assert (found["notebook"]["milli_gpus"], found["notebook"]["gpus"]) == (142, 1)
        assert "16.14/87.9" in moorage("get", "queues")
        usage = json.loads(moorage("usage", "--by=team,gpu", "-ojson"))["usage"]
        assert {(each["team"].removeprefix("Queue/"), each["gpu"]) for each in usage} == {
            *(("opportunistic", "mi300"), ("opportunistic", "h100"), ("guaranteed", "h100")),
            *(("research", "mi300"), ("research", "mig")),
        }
        trace = tmp_path / "trace.csv"
        moorage("export", "--trace", trace)
        replay = ("--trace", trace, "--nodes", MIXED / "nodes.csv", "-f", MIXED / "queues.yaml")
        assert MIG in trace.read_text()
        assert re.search(r"jobs that never fit +0\n", succeed("simulate", *replay))
