"""Stopping `moorage up`, gently or not, and starting it again."""

import os
import signal

import pytest

from tests.support.commands import ANY_PORTS, GKE, alive, eventually, moorage_up, refusal, succeed

pytestmark = pytest.mark.slow


def decided(up):
    workloads = up.get("workloads")
    return workloads if all(each["nodes"] or each["wait"] for each in workloads) else None


def decisions(workloads):
    return {each["uid"]: (each["state"], each["attempt"], each["nodes"]) for each in workloads}


def test_a_restart_after_kill_9_resumes_and_ctrl_c_then_stops_everything(tmp_path):
    files = [GKE / "topology.yaml", GKE / "queues.yaml", GKE / "nodes.csv", *sorted(GKE.glob("jobs/*.yaml"))]
    with moorage_up(tmp_path, "--data", "data") as first:
        succeed("apply", "--server", first.grpc, *(f"--filename={file}" for file in files))
        before, nodes = decisions(eventually(lambda: decided(first))), first.get("nodes")
        assert [state for state, _, _ in before.values()] == ["ADMITTED"] * 4 + ["PENDING"]
        assert str(tmp_path / "data") in refusal("up", *ANY_PORTS, "--data", tmp_path / "data", code=1)
        started = first.descendants()
        first.process.kill()

    with moorage_up(tmp_path, "--data", "data") as second:
        assert decisions(eventually(lambda: decided(second))) == before
        assert second.get("nodes") == nodes
        started += second.descendants()
        os.killpg(second.process.pid, signal.SIGINT)
        assert second.process.wait() == 0
    assert alive(started) == []
