"""Starts the sandbox and Moorage, runs the example Jobs through kubectl, and stops it all."""

import asyncio
import json
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from moorage.client import Client
from moorage.model.errors import MoorageError, Reason
from moorage.model.workload import Workload, WorkloadState
from moorage_cli.common.signals import ignore_stops
from moorage_cli.demos import report
from moorage_cli.demos.busy_lab import LabJobs
from moorage_cli.demos.examples import example_jobs, gke_examples
from moorage_cli.demos.report import step
from moorage_cli.demos.up_process import moorage_up, stopped, wait_until_ready
from moorage_k8s.install.install import install
from moorage_sandbox.control_plane import ControlPlane
from moorage_sandbox.nodes import gke_nodes

BLOCKS, SUBBLOCKS, HOSTS = 2, 5, 10
# The first Job must still run when the last is created, even on a busy machine, or none would wait.
RUN_SECONDS = 12
_TIMEOUT_S = 120
_POLL_S, _ARRIVAL_S = 0.1, 15


def _items(cluster: ControlPlane, kind: str) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = json.loads(cluster.kubectl("get", kind, "--output=json"))["items"]
    return items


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
    report.show_ranks(workloads, _items(cluster, "pods"), _items(cluster, "nodes"))
    report.show_waits(workloads, client)
    report.show_gpu_time(workloads, client)
    if unfinished := [each.spec.name for each in workloads if each.status.state is not WorkloadState.SUCCEEDED]:
        raise MoorageError(Reason.INTERNAL, f"{', '.join(unfinished)} did not complete.")
    step(f"\nAll {len(workloads)} Jobs completed.")


def _show_addresses(cluster: ControlPlane, grpc: str, http: str) -> None:
    report.heading(f"Still running, until Ctrl-C. The console is at {http}")
    print('The week before now, and all work in the namespace "simulated", never really ran. In another terminal:')
    report.show_commands(cluster.kubeconfig, grpc)


def run_gke_demo(*, keep: bool) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moorage-demo-")))
        step("Starting etcd, kube-apiserver and kube-controller-manager (the first run downloads them)")
        cluster = stack.enter_context(ControlPlane(folder / "kubernetes"))
        step("Installing Moorage's CRDs and admission policies")
        asyncio.run(install(cluster.kubeconfig, False))
        nodes = gke_nodes(BLOCKS, SUBBLOCKS, HOSTS)
        if keep:
            from moorage_cli.demos.week import store_week

            step("Simulating a week of a made-up lab, as the ledger's past")
            store_week(folder / "postgres", nodes, time.time_ns() // 1_000_000)
        step("Starting Postgres, the ledger, placement, admission and the Kubernetes adapter")
        up = stack.enter_context(moorage_up(folder, cluster.kubeconfig))
        stack.callback(ignore_stops)

        step(f"Adding {BLOCKS * SUBBLOCKS * HOSTS} nodes of 8 GPUs, GKE's topology and its queues")
        cluster.add_nodes(nodes)
        for manifest in ("topology.yaml", "queues.yaml"):
            cluster.kubectl("apply", f"--filename={gke_examples() / manifest}")
        ready = wait_until_ready(up, folder)
        client = stack.enter_context(Client(ready["grpc"]))
        _run_jobs(cluster, client)
        if keep:
            step("\nFilling the fleet with the lab's Jobs")
            lab_jobs = LabJobs(cluster, client)
            lab_jobs.fill_fleet()
            with suppress(KeyboardInterrupt):
                _show_addresses(cluster, ready["grpc"], ready["http"])
                while up.poll() is None:
                    lab_jobs.add_one()
                    time.sleep(_ARRIVAL_S)
                raise stopped(folder)
