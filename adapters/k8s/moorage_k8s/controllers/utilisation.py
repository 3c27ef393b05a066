"""Reads how busy each workload's GPUs are from Prometheus, which has it from NVIDIA's DCGM exporter."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from statistics import fmean

import aiohttp
import msgspec

from moorage.model.admission import Observation, ObservationKind
from moorage.model.fleet import GPU
from moorage.model.workload import Workload
from moorage_k8s import metrics
from moorage_k8s.client.metadata import now_ms
from moorage_k8s.core.model.objects import Phase, Pod
from moorage_k8s.reconciler.context import ControllerContext

log = logging.getLogger(__name__)

METRIC = "DCGM_FI_DEV_GPU_UTIL"
# The metric does not measure MIG instances, for which some exporters report 0 however busy they are.
_WHOLE_GPUS = f'{METRIC}{{GPU_I_ID=""}}'
_LABELS = "namespace, pod, exported_namespace, exported_pod, UUID, gpu"
_TIMEOUT = aiohttp.ClientTimeout(total=30)
_WORKLOADS_PER_TURN = 200

# By a pod's namespace and name: how busy each of its GPUs was, from 0 to 1.
Readings = Mapping[tuple[str, str], Mapping[str, float]]


class _Series(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Vector(msgspec.Struct):
    result: list[_Series]


class _Answer(msgspec.Struct):
    data: _Vector


def _readings(body: bytes) -> Readings:
    pods: dict[tuple[str, str], dict[str, float]] = {}
    for series in msgspec.json.decode(body, type=_Answer).data.result:
        labels, percent = series.metric, float(series.value[1])
        # This leaves out NaN, and the huge numbers by which DCGM says that it has no reading.
        if 0 <= percent <= 100:
            # Prometheus renames the exporter's labels where they clash with those of the exporter's own pod.
            namespace, name = (labels.get(f"exported_{key}") or labels.get(key, "") for key in ("namespace", "pod"))
            gpus, gpu = pods.setdefault((namespace, name), {}), labels.get("UUID") or labels.get("gpu", "")
            gpus[gpu] = max(gpus.get(gpu, 0), percent / 100)
    return pods


def _busy(workload: Workload, pods: Iterable[Pod], readings: Readings, since_ms: int) -> float | None:
    """The mean over the attempt's GPUs, or None unless each of them was measured."""
    status = workload.status
    values: list[float] = []
    for pod in pods:
        if pod.assigned_in(status.attempt) and pod.phase is Phase.RUNNING and (asked := pod.requests.get(GPU, 0)):
            gpus = readings.get((pod.namespace, pod.name), {})
            # Readings from before a pod's start are of an earlier pod with its name.
            if len(gpus) < asked or pod.started_at_ms > since_ms:
                return None
            values += gpus.values()
    pairs = zip(workload.spec.pod_sets, status.assignments, strict=False)
    held = sum(pod_set.requests.get(GPU, 0) * sum(map(bool, each.nodes)) for pod_set, each in pairs)
    return fmean(values) if values and len(values) >= held else None


class Utilisation:
    def __init__(self, url: str, every_s: float) -> None:
        self._url = f"{url.rstrip('/')}/api/v1/query"
        self._every_ms = round(every_s * 1000)
        # These outlast a restart of the reconciler, so that samples are taken even if it restarts within each period.
        self._sampled_at_ms = 0
        self._failing = False

    async def __call__(self, context: ControllerContext) -> None:
        async with aiohttp.ClientSession(timeout=_TIMEOUT) as http:
            while True:
                await asyncio.sleep(min(self._every_ms, self._sampled_at_ms + self._every_ms - now_ms()) / 1000)
                at_ms = now_ms()
                since_last_ms, self._sampled_at_ms = at_ms - self._sampled_at_ms, at_ms
                period_ms = since_last_ms if 0 < since_last_ms < 2 * self._every_ms else self._every_ms
                metrics.MEASURED.set(await self._sample(context, http, at_ms, period_ms))

    async def _sample(self, context: ControllerContext, http: aiohttp.ClientSession, at_ms: int, period_ms: int) -> int:
        running = [
            each for each in context.workloads.values() if each.status.state.holds_nodes and each.status.milli_gpus
        ]
        readings = await self._read(http, at_ms, period_ms) if running else {}
        measured = 0
        for count, workload in enumerate(running if readings else (), start=1):
            uid, attempt = workload.spec.uid, workload.status.attempt
            if (busy := _busy(workload, context.pods_of(uid), readings, at_ms - period_ms)) is not None:
                kind = ObservationKind.UTILISATION
                context.observe(Observation(uid, attempt, kind, at_ms=at_ms, busy=busy, period_ms=period_ms))
                measured += 1
            if count % _WORKLOADS_PER_TURN == 0:
                await asyncio.sleep(0)
        return measured

    async def _read(self, http: aiohttp.ClientSession, at_ms: int, period_ms: int) -> Readings:
        # `and` drops a series that ended within the period, as when its exporter went down.
        query = f"max by ({_LABELS}) (avg_over_time({_WHOLE_GPUS}[{period_ms}ms]) and {METRIC})"
        try:
            async with http.get(self._url, params={"query": query, "time": f"{at_ms / 1000:.3f}"}) as response:
                if not response.ok:
                    raise ValueError(f"it answered {response.status} {response.reason}")
                readings = _readings(await response.read())
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, ValueError) as error:
            metrics.SAMPLES_FAILED.inc()
            if not self._failing:
                log.warning("Prometheus gives no GPU utilisation, so nothing counts as idle: %s", error)
            self._failing = True
            return {}
        self._failing = False
        return readings
