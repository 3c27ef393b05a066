"""Starts the sandbox and Moorage, runs the example Jobs through kubectl, and stops it all."""

import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from moorage.client import Client
from moorage.model.errors import MoorageError, Reason
from moorage.model.workload import Workload, WorkloadState
from moorage_cli.demos import report
from moorage_cli.demos.busy_lab import LabJobs
from moorage_cli.demos.examples import example_folder, example_jobs
from moorage_cli.demos.report import step
from moorage_cli.demos.up_process import UpProcess
from moorage_sandbox.control_plane import ControlPlane
from moorage_sandbox.nodes import gke_nodes

BLOCKS, SUBBLOCKS, HOSTS = 2, 5, 10
# The first Job must still run when the last is created, even on a busy machine, or none would wait.
RUN_SECONDS = 12
_TIMEOUT_S = 120
_POLL_S = 0.1


def _create_jobs(cluster: ControlPlane, client: Client) -> list[str]:
    """Creates each once Moorage has seen the one before, as Kubernetes' timestamps only order whole seconds."""
    names: list[str] = []
    for job in example_jobs(RUN_SECONDS):
        created = json.loads(cluster.kubectl("create", "--filename=-", "--output=json", stdin=json.dumps(job)))
        names.append(created["metadata"]["name"])
        step(f"  job.batch/{names[-1]} created")
        _await_workloads(client, names, finished=False)
    return names


def _await_workloads(client: Client, names: list[str], *, finished: bool) -> list[Workload]:
    deadline = time.monotonic() + _TIMEOUT_S
    while True:
        known = {each.spec.name: each for each in client.workloads(namespace="default")}
        late = [name for name in names if name not in known or (finished and not known[name].status.state.finished)]
        if not late or (time.monotonic() > deadline and known.keys() >= set(names)):
            return [known[name] for name in names]
        if time.monotonic() > deadline:
            raise MoorageError(Reason.UNAVAILABLE, f"{', '.join(late)} never reached Moorage.")
        time.sleep(_POLL_S)


def _run_jobs(cluster: ControlPlane, client: Client) -> None:
    step("Creating the Jobs with kubectl")
    names = _create_jobs(cluster, client)
    step(f"Waiting for them to finish; each pod runs for {RUN_SECONDS} s")
    workloads = _await_workloads(client, names, finished=True)
    pods, nodes = (json.loads(cluster.read(f"/api/v1/{kind}"))["items"] for kind in ("pods", "nodes"))
    report.show_ranks(workloads, pods, nodes)
    report.show_waits(workloads, client)
    report.show_gpu_time(workloads, client)
    if unfinished := [each.spec.name for each in workloads if each.status.state is not WorkloadState.SUCCEEDED]:
        raise MoorageError(Reason.INTERNAL, f"{', '.join(unfinished)} did not complete.")
    step(f"\nAll {len(workloads)} Jobs completed.")


def run_gke_demo(*, keep: bool) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moorage-demo-")))
        step("Starting etcd, kube-apiserver and kube-controller-manager (the first run downloads them)")
        cluster = stack.enter_context(ControlPlane(folder / "kubernetes"))
        nodes = gke_nodes(BLOCKS, SUBBLOCKS, HOSTS)
        if keep:
            from moorage_cli.demos.week import store_week

            step("Simulating a week of a made-up lab, as the ledger's past")
            store_week(folder / "postgres", nodes, time.time_ns() // 1_000_000)
        up = UpProcess(folder, cluster.kubeconfig, stack)

        step(f"Adding {BLOCKS * SUBBLOCKS * HOSTS} nodes of 8 GPUs, GKE's topology and its queues")
        cluster.add_nodes(nodes)
        for manifest in ("topology.yaml", "queues.yaml"):
            cluster.kubectl("apply", f"--filename={example_folder('gke') / manifest}")
        client = stack.enter_context(up.connect())
        _run_jobs(cluster, client)
        if keep:
            step("\nFilling the fleet with the lab's Jobs")
            lab_jobs = LabJobs(cluster, client)
            lab_jobs.fill_fleet()
            note = 'The week before now, and all work in the namespace "simulated", never really ran.'
            up.keep(lab_jobs.next_arrival, note)
