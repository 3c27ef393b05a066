"""Runs examples/training on real kubelets, preempts it, and shows it resume."""

import json
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from moorage.client import Client
from moorage.model.errors import MoorageError, Reason
from moorage.model.workload import WorkloadState
from moorage_cli.common.terminal import plain
from moorage_cli.demos import report
from moorage_cli.demos.examples import example_folder
from moorage_cli.demos.report import step
from moorage_cli.demos.up_process import UpProcess
from moorage_sandbox.real.cluster import RealCluster

NODES, GPUS_PER_NODE = 4, 2
_JOB = "train"
_TIMEOUT_S = 300
_POLL_S = 0.2


class _Progress:
    """Prints each change of a workload's state, and what rank 0 logs on the volume."""

    def __init__(self, client: Client, log: Path) -> None:
        self._client = client
        self._log = log
        self.lines: list[str] = []
        self.states: dict[str, WorkloadState] = {}

    def show_until(self, happened: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while not happened():
            if self.states.get(_JOB) is WorkloadState.FAILED or time.monotonic() > deadline:
                raise MoorageError(Reason.INTERNAL, f"The training Job did not {what}.")
            time.sleep(_POLL_S)
            self._show_states()
            self._show_log()

    def _show_states(self) -> None:
        for workload in self._client.workloads(namespace="default"):
            name, state = workload.spec.name, workload.status.state
            if self.states.get(name) is not state:
                self.states[name] = state
                step(f"  Moorage: {name} is {state.name}")

    def _show_log(self) -> None:
        with suppress(FileNotFoundError):
            *whole_lines, _ = self._log.read_text().split("\n")
            for line in whole_lines[len(self.lines) :]:
                step(plain(f"    {line}"))
            self.lines = whole_lines


def _preempt_and_resume(cluster: RealCluster, client: Client, volume: Path) -> None:
    example = example_folder("training")
    progress = _Progress(client, volume / _JOB / "rank-0.log")
    report.heading("Training: 4 ranks of 1 GPU, which sum their gradients over the pod network")
    cluster.kubectl("apply", f"--kustomize={example}")
    progress.show_until(lambda: any("loss" in line for line in progress.lines), "start")
    report.heading("An urgent Job needs 6 of the 8 GPUs")
    cluster.kubectl("create", f"--filename={example / 'urgent.yaml'}")
    progress.show_until(lambda: progress.states.get(_JOB) is WorkloadState.SUCCEEDED, "finish")

    report.heading("What each rank's last pod says")
    pods = json.loads(cluster.kubectl("get", "pods", f"--selector=job-name={_JOB}", "--output=json"))["items"]
    for pod in pods:
        last_line = cluster.kubectl("logs", "--tail=1", pod["metadata"]["name"]).strip()
        step(plain(f"  {pod['spec']['nodeName']}  {last_line}"))
    report.show_gpu_time(client.workloads(namespace="default"), client)
    step(f"\nThe training Job completed in {client.workload(name=_JOB).status.attempt} attempts.")


def run_training(*, keep: bool) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moorage-demo-")))
        step(f"Starting Kubernetes with {NODES} real kubelets, in private namespaces (the first run downloads them)")
        cluster = stack.enter_context(RealCluster(folder / "kubernetes", nodes=NODES, gpus_per_node=GPUS_PER_NODE))
        up = UpProcess(folder, cluster.kubeconfig, stack)

        cluster.kubectl("apply", f"--filename={example_folder('training') / 'queues.yaml'}")
        volume = cluster.add_shared_volume("checkpoints")
        client = stack.enter_context(up.connect())
        _preempt_and_resume(cluster, client, volume)
        if keep:
            up.keep(up.process.wait)
