"""A backup with pg_dump, restored after the cluster has moved on."""

import asyncio
import subprocess

import pytest

from moorage.model.workload import StopCause, WaitCause
from moorage.model.workload import WorkloadState as State
from moorage_sandbox.programs import program
from tests.support.k8s_objects import job, pod
from tests.support.scene import member, scene_on, urgent, with_one_queue

pytestmark = pytest.mark.slow


async def run(name, *args):
    await asyncio.to_thread(subprocess.run, [program(name), *args], check=True)


async def pod_uids(scene):
    return {each["metadata"]["uid"] for each in await scene.bound()}


async def test_a_restore_stops_no_running_pod_and_gives_no_gpu_twice(installed_plane, database_url, tmp_path):
    await asyncio.to_thread(with_one_queue, installed_plane)
    async with scene_on(installed_plane, database_url) as scene:
        await scene.add_nodes("n1", "n2", "n3", "n4")
        await scene.apply(urgent(job("steady", 1)), urgent(job("ended", 1)), job("evicted", 1), job("restarted", 1))
        await scene.runs("steady", "ended", "evicted", "restarted")
        await scene.apply(job("waited", 1))
        await scene.waits("waited", WaitCause.FULL_NOW)
        await run("pg_dump", "--format=custom", f"--file={tmp_path / 'backup'}", database_url)

        await scene.kubectl("delete", "job", "ended")
        await scene.runs("waited")
        await scene.kubectl("annotate", "job", "evicted", "restarted", "moorage.dev/hold=true")
        await scene.apply(urgent(job("new", 2)))
        await scene.runs("new")
        await scene.end_pods("job-name=new,batch.kubernetes.io/job-completion-index=0")
        await scene.kubectl("annotate", "job", "restarted", "moorage.dev/hold-")
        await scene.reaches("restarted", State.RUNNING, attempt=2)
        await scene.add_nodes("n5")
        await scene.apply(*(member(pod(f"p{n}", 2), "pair", 2) for n in range(2)), pod("lone", 2))
        await scene.runs("pair", "lone")
        await scene.kubectl("annotate", "job", "evicted", "moorage.dev/hold-")
        await scene.waits("evicted", WaitCause.FULL_NOW)
        await scene.stop("adapter")
        await scene.stop("services")
        running, free = await pod_uids(scene), {"n1": 0, "n2": 0, "n3": 0, "n4": 0, "n5": 2}

        await run("psql", "-qc", "DROP SCHEMA public CASCADE; CREATE SCHEMA public", database_url)
        await run("pg_restore", "--single-transaction", "--no-owner", f"--dbname={database_url}", tmp_path / "backup")
        scene.start_services()
        scene.start_adapter()
        statuses = [await scene.runs(name) for name in ("new", "steady", "waited", "restarted", "pair", "lone")]
        assert [each.attempt for each in statuses] == [1, 1, 1, 2, 1, 1]
        assert (await scene.waits("evicted", WaitCause.FULL_NOW)).stop.cause is StopCause.OUTDATED
        assert (await scene.status("ended")).state is State.CANCELLED
        await scene.becomes(scene.free_gpus, free)
        assert (await pod_uids(scene), await scene.charged()) == (running, 38)
        intervals = [each for each in await scene.intervals() if each.gpus and each.start_at_ms != each.end_at_ms]
        assert all(each.estimated for each in intervals if each.end_at_ms)
        adopted_at_ms = statuses[0].usage[0].start_at_ms
        assert max(each.end_at_ms for each in intervals) <= adopted_at_ms

        await scene.end_pods("job-name=new")
        await scene.runs("evicted")
