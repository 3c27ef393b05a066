"""Kills and freezes real processes under load, and then checks that nothing was lost.

python -m tests.faults.chaos --faults 200
"""

import argparse
import os
import signal
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path
from random import Random

from moorage.model.workload import WorkloadState
from moorage_cli.common.naming import lookup
from tests.faults import agreement
from tests.faults.deployment import SERVICES, deployed
from tests.faults.load import Load, create, prepare
from tests.support import k8s_objects
from tests.support.commands import eventually
from tests.support.scene import urgent

FAULTS = (*(f"{how} {service}" for how in ("kill", "freeze") for service in SERVICES), "postgres", "kube-apiserver")


class Probe:
    """A Job that needs no GPU, and can run only if every service works."""

    def __init__(self, deployment):
        self._cluster, self._client, self._numbers = deployment.cluster, deployment.client(), count()
        self.names = []

    def runs(self):
        self.names.append(name := f"probe-{next(self._numbers)}")
        manifest = k8s_objects.job(name, 1, 0, run_s=0.1)
        manifest["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "1m"}}
        manifest["spec"]["template"]["spec"]["tolerations"] = [{"operator": "Exists"}]
        create(self._cluster, urgent(manifest))
        # The Job controller waits up to a minute before it turns to an API server that has restarted often.
        eventually(lambda: (status := self._status(name)) and status.state >= WorkloadState.RUNNING, 150)

    def _status(self, name):
        return getattr(lookup(self._client, name=name), "status", None)


def strike(deployment, fault, dice, probe):
    """Returns once work flows again. A replica that is killed or frozen for long is done without until then."""
    if fault in ("postgres", "kube-apiserver"):
        (deployment.postgres.crash if fault == "postgres" else deployment.cluster.restart_api_server)()
        probe.runs()
        return
    how, service = fault.split()
    replicas = deployment.replicas[service]
    for each in replicas:
        each.wait_until_ready()
    victim = deployment.in_use(service) if dice.random() < 0.9 else dice.choice(replicas)
    if how == "kill":
        victim.stop()
        probe.runs()
        victim.start()
        return
    victim.process.send_signal(signal.SIGSTOP)
    if dice.random() < 0.25:
        time.sleep(dice.uniform(0.5, 6))
    else:
        probe.runs()
    victim.process.send_signal(signal.SIGCONT)


def run(folder, faults, seed=0, checks_epoch=True, tell=lambda line: None):
    """Returns how often each event is in the history."""
    dice = Random(seed)
    with deployed(folder, checks_epoch) as deployment:
        prepare(deployment)
        sentinel_pods, probe = agreement.running_pods(deployment.cluster), Probe(deployment)
        with Load(deployment, seed).running() as load:
            for number, fault in enumerate(faults, 1):
                time.sleep(dice.random())
                began = time.monotonic()
                strike(deployment, fault, dice, probe)
                load.check()
                tell(f"{number:4} {fault:18} {time.monotonic() - began:5.1f} s")
            for replica in deployment.everyone():
                replica.wait_until_ready()
            probe.runs()
        load.jobs += probe.names
        history = agreement.check(deployment, load, sentinel_pods)
        tell(f"{len(load.jobs):,} Jobs and {len(load.submitted):,} workloads from the API all agree.")
        return Counter(each.event for each in history)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=len(FAULTS), help="how many; each kind comes equally often")
    parser.add_argument("--only", choices=FAULTS, help="one kind of fault")
    parser.add_argument("--seed", type=int, default=0, help="decides their order, but not their timing")
    parser.add_argument("--without-epoch-check", action="store_true", help="break the ledger, to see the checks fail")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the logs in this new folder")
    given = parser.parse_args()
    faults = [given.only or FAULTS[number % len(FAULTS)] for number in range(given.faults)]
    Random(given.seed).shuffle(faults)
    # It starts programs while it holds gRPC channels, which those programs never use.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        tell = partial(print, flush=True)
        events = run((given.keep or Path(folder)).absolute(), faults, given.seed, not given.without_epoch_check, tell)
    print(f"{len(faults)} faults survived, with {events['ADMITTED']:,} starts and {events['STOPPING']:,} evictions.")


if __name__ == "__main__":
    main()
