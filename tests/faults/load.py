"""Keeps a deployment busy with Jobs and API calls, and remembers what was acknowledged."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from random import Random

from moorage.model.admission import Observation, ObservationKind
from moorage.model.errors import MoorageError
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from tests.support import builders, k8s_objects
from tests.support.commands import eventually
from tests.support.scene import urgent

# Two Jobs that run throughout, and that nothing may evict.
SENTINELS = ("sentinel-1", "sentinel-2")
MOST_WAITING, MOST_OPEN = 4, 4


def create(cluster, *manifests):
    """Through any restart of the API server."""

    def tried():
        try:
            k8s_objects.apply(cluster, *manifests)
        except MoorageError:
            return False
        return True

    eventually(tried, 180)


def prepare(deployment):
    high = k8s_objects.kueue("WorkloadPriorityClass", "high", {}) | {"value": 100}
    del high["spec"]
    preempting = k8s_objects.cluster_queue(preemption={"withinClusterQueue": "LowerPriority"})
    create(deployment.cluster, *k8s_objects.queues())
    create(deployment.cluster, preempting, high)
    create(deployment.cluster, *(urgent(k8s_objects.job(name, 2, 4, run_s=10**6)) for name in SENTINELS))
    client = deployment.client()
    eventually(lambda: len(client.workloads(states=[WorkloadState.RUNNING])) == len(SENTINELS))


class Load:
    def __init__(self, deployment, seed):
        self._deployment, self._seed = deployment, seed
        self._stop = threading.Event()
        self.jobs = []
        # The uid that each name was acknowledged with, and the uids whose ends were.
        self.submitted, self.ended = {}, set()

    def _create_jobs(self):
        dice, client = Random(self._seed), self._deployment.client()
        while not self._stop.wait(1):
            if len(client.workloads(states=[WorkloadState.PENDING])) < MOST_WAITING:
                name, (pods, gpus) = f"job-{len(self.jobs)}", dice.choice([(1, 8), (2, 4), (2, 8), (3, 8)])
                manifest = k8s_objects.job(name, pods, gpus, run_s=dice.randint(1, 6), stop_s=dice.choice([0, 1]))
                create(self._deployment.cluster, urgent(manifest) if dice.random() < 0.25 else manifest)
                self.jobs.append(name)

    def _call(self):
        client, unfinished = self._deployment.client(), []
        for number in count():
            if not self._stop.is_set():
                # With no uid, only its request id keeps a repeat from making another workload.
                spec = replace(builders.job(f"call-{number}", "1x2", "team", priority=100), uid="")
                [submission] = client.submit([spec])
                self.submitted[spec.name] = submission.uid
                unfinished.append(submission.uid)
            elif not unfinished:
                return
            if len(unfinished) > MOST_OPEN or self._stop.is_set():
                problems = client.report([Observation(uid := unfinished.pop(0), kind=ObservationKind.SUCCEEDED)])
                assert not problems, f"a workload that was acknowledged is lost: {problems}"
                self.ended.add(uid)
            time.sleep(0.1)

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(2) as threads:
            self._work = [threads.submit(self._create_jobs), threads.submit(self._call)]
            try:
                yield self
            finally:
                self._stop.set()
        self.check()

    def check(self):
        for each in self._work:
            if each.done():
                each.result()
