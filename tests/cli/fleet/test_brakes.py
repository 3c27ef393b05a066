"""`pause` and `resume` against `moorage up`."""

import pytest

from tests.support.commands import GKE, eventually, fetch, moorage, succeed

pytestmark = pytest.mark.slow


@pytest.fixture
def run(up):
    yield lambda *args: succeed(*args, MOORAGE_SERVER=up.grpc)
    succeed("resume", "--admissions", "--evictions", "--cap", MOORAGE_SERVER=up.grpc)


def states(printed):
    return [line.partition(" by ")[0].rstrip(".") for line in printed.splitlines()]


def test_each_command_says_what_is_in_force_and_a_cap_stays_until_it_is_named(run):
    capped = "Evictions are capped at 64 GPUs a minute"
    assert states(run("pause", "--cap", "64")) == ["Admissions go on", capped]
    assert states(run("pause")) == states(run("pause")) == ["Admissions are paused", "Evictions are paused", capped]
    assert states(run("resume", "--evictions")) == ["Admissions are paused", capped]
    assert states(run("resume")) == ["Admissions go on", capped]
    assert states(run("resume", "--cap")) == ["Admissions go on", "Evictions go on, with no cap"]
    assert moorage("pause", "--cap", "0").returncode == 2


def test_a_pause_shows_wherever_people_look(up, run):
    run("pause", "--admissions")
    run("submit", "waiter", "--queue", "training", "--gpus", "8")
    assert "PAUSED" in run("get", "workloads")
    assert "moorage resume" in run("explain", "waiter")
    assert "Admissions are paused" in fetch(up.http)[1]
    assert 'moorage_admission_paused{what="admissions"} 1.0' in fetch(f"{up.http}/metrics")[1]
    assert "are paused" in moorage("apply", "--dry-run", "-f", GKE / "queues.yaml", MOORAGE_SERVER=up.grpc).stderr
    assert run("resume", "--dry-run").splitlines()[1].split()[:2] == ["start", "default/waiter"]
    assert "PAUSED" in run("get", "workloads")
    run("resume")
    eventually(lambda: "ADMITTED" in run("get", "workloads"))
