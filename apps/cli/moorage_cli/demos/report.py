"""Tells what became of the demo's Jobs, from the cluster's own pods and the ledger."""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from moorage.client import Client
from moorage.model.accelerators import whole_gpus
from moorage.model.fleet import BLOCK, SUBBLOCK, level_name
from moorage.model.quantities import counted
from moorage.model.workload import Workload
from moorage_cli.common.terminal import plain, print_table
from moorage_sandbox.programs import program

Object = Mapping[str, Any]

_RANK = "batch.kubernetes.io/job-completion-index"
_JOB = "batch.kubernetes.io/job-name"


def step(text: str) -> None:
    print(text, flush=True)


def heading(text: str) -> None:
    Console().print(Text(f"\n{text}", style="bold"), soft_wrap=True)


def _span(first: object, last: object, between: str) -> str:
    return str(first) if first == last else f"{first}{between}{last}"


def _request(workload: Workload) -> str:
    topology = workload.spec.pod_sets[0].topology
    level = level_name(topology.required or topology.preferred)
    asked = f"{'requires' if topology.required else 'prefers'} one {level}" if level else "runs anywhere"
    return f"{counted(workload.spec.pods, 'pod')}, {counted(whole_gpus(workload.status.milli_gpus), 'GPU')}, {asked}"


def _stretches(job: str, pods: Sequence[Object], labels: Mapping[str, Object]) -> Iterator[tuple[str, ...]]:
    """One row for each run of consecutive ranks on neighbouring nodes of one subblock."""
    placed = sorted(
        (int(pod["metadata"]["annotations"][_RANK]), pod["spec"]["nodeName"])
        for pod in pods
        if pod["metadata"]["labels"].get(_JOB) == job and pod["spec"].get("nodeName")
    )
    in_fleet = {node: place for place, node in enumerate(sorted(labels))}
    in_job = {node: place for place, node in enumerate(dict.fromkeys(node for _, node in placed))}

    def stretch(pod: tuple[int, str]) -> tuple[int, str, str]:
        _, node = pod
        return in_fleet[node] - in_job[node], labels[node][BLOCK], labels[node][SUBBLOCK]

    for (_, *domain), members in groupby(placed, stretch):
        ranks, nodes = zip(*members, strict=True)
        yield _span(ranks[0], ranks[-1], "-"), *domain, _span(nodes[0], nodes[-1], " .. ")


def show_ranks(workloads: Sequence[Workload], pods: Sequence[Object], nodes: Sequence[Object]) -> None:
    heading("Where each rank landed")
    labels = {node["metadata"]["name"]: node["metadata"]["labels"] for node in nodes}
    for workload in workloads:
        print(f"  {workload.spec.name}: {_request(workload)}")
        rows = _stretches(workload.spec.name, pods, labels)
        print_table(("RANKS", "BLOCK", "SUBBLOCK", "NODES"), rows, indent="    ")


def show_waits(workloads: Sequence[Workload], client: Client) -> None:
    heading("Which Jobs waited, and why")
    waits = {each.spec.uid: [entry for entry in client.history(uid=each.spec.uid) if entry.cause] for each in workloads}
    for workload in workloads:
        if entries := waits[workload.spec.uid]:
            waited_ms = workload.status.admitted_at_ms - workload.status.submitted_at_ms
            outcome = f"waited {waited_ms / 1000:.1f} s" if workload.status.attempt else "is still waiting"
            print(f"  {workload.spec.name} {outcome}")
            for entry in entries:
                print(plain(f"    {entry.cause}: {entry.message}"))
    if not any(waits.values()):
        print("  None waited.")


def show_gpu_time(workloads: Sequence[Workload], client: Client) -> None:
    heading("GPU time in the ledger")
    rows = []
    for workload in workloads:
        closed = [each for each in client.intervals(uid=workload.spec.uid) if each.end_at_ms]
        gpu_ms = sum(each.gpus * (each.end_at_ms - each.start_at_ms) for each in closed)
        rows.append(
            (
                workload.spec.name,
                workload.status.state.name,
                whole_gpus(workload.status.milli_gpus),
                f"{gpu_ms / 1000:,.0f}",
            )
        )
    print_table(("JOB", "STATE", "GPUS", "GPU_SECONDS"), rows, indent="  ")
    for usage in client.usage(group_by=("queue",)):
        if usage.queue in {each.status.queue for each in workloads}:
            print(f"  Charged to {usage.queue}: {usage.gpu_ms / 1000:,.0f} GPU-seconds")


def show_commands(kubeconfig: Path, grpc: str) -> None:
    moorage = [str(Path(sys.executable).with_name("moorage"))]
    for command in (
        [*moorage, "get", "workloads", "-n", "default", "--server", grpc],
        [*moorage, "usage", "--by", "team,gpu", "--server", grpc],
        [str(program("kubectl")), "--kubeconfig", str(kubeconfig), "get", "pods", "-o", "wide"],
    ):
        print(f"  {shlex.join(command)}", flush=True)
